#include "acl/runtime.h"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>

namespace kvpool::acl {
namespace {

constexpr size_t kMaxBatch = 4096;
constexpr uintptr_t kStreamAlignment = 64;
constexpr int32_t kForever = -1;

void check(const char* call, Error error) {
  if (error == 0) return;
  throw std::runtime_error(
      std::string(call) + " failed with ACL error " + std::to_string(error) +
      (error == kStreamTimeout ? ": the copy outlasted ASCEND_TRANSFER_TIMEOUT" : ""));
}

template <class Function>
bool bind(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

// Puts the thread back in the context that it is in now. torch_npu selects one once for each
// thread, and then counts on it.
class CallersContext {
 public:
  explicit CallersContext(const Runtime& runtime) : runtime_(runtime) {
    runtime.get_context(&context_);  // It fails, or gives null, on a thread that has none.
  }
  CallersContext(const CallersContext&) = delete;
  CallersContext& operator=(const CallersContext&) = delete;

  ~CallersContext() {
    if (context_) {
      runtime_.set_context(context_);
    } else if (runtime_.create_context(&context_, runtime_.device) == 0) {
      // ACL refuses to make null current. A thread has no context only once its own is destroyed.
      runtime_.destroy_context(context_);
    }
  }

 private:
  const Runtime& runtime_;
  void* context_ = nullptr;
};

}  // namespace

Runtime::Runtime(const std::vector<std::string>& libraries, int32_t index) : device(index) {
  std::string reasons;
  for (const std::string& candidate : libraries) {
    name = candidate;
    void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library && bind(library, "aclrtSetDevice", set_device) &&
        bind(library, "aclrtCreateContext", create_context) &&
        bind(library, "aclrtDestroyContext", destroy_context) &&
        bind(library, "aclrtGetCurrentContext", get_context) &&
        bind(library, "aclrtSetCurrentContext", set_context) &&
        bind(library, "aclrtMallocHost", malloc_host) &&
        bind(library, "aclrtFreeHost", free_host) && bind(library, "aclrtMalloc", malloc_device) &&
        bind(library, "aclrtFree", free_device) &&
        bind(library, "aclrtCreateStream", create_stream) &&
        bind(library, "aclrtSetStreamFailureMode", set_failure_mode) &&
        bind(library, "aclrtDestroyStream", destroy_stream) &&
        bind(library, "aclrtSynchronizeStreamWithTimeout", synchronize) &&
        bind(library, "aclrtMemcpyAsync", copy_one) && bind(library, "aclrtMemcpy", copy_now)) {
      bind(library, "aclrtStreamAbort", abort_stream);
      bind(library, "aclrtHostRegisterV2", register_host);
      bind(library, "aclrtHostUnregister", unregister_host);
      batches = bind(library, "aclrtMemcpyBatchAsync", copy_batch);
      return;
    }
    const char* reason = dlerror();
    reasons += (reasons.empty() ? "" : "; ") + (reason ? reason : name);
  }
  throw std::runtime_error(reasons);
}

void* Runtime::allocate(size_t size) const {
  const CallersContext restored(*this);
  void* memory = nullptr;
  check("aclrtSetDevice", set_device(device));
  check("aclrtMallocHost", malloc_host(&memory, size));
  return memory;
}

void* Runtime::allocate_on_device(size_t size) const {
  const CallersContext restored(*this);
  void* memory = nullptr;
  check("aclrtSetDevice", set_device(device));
  check("aclrtMalloc", malloc_device(&memory, size, MallocPolicy::kHugePagesFirst));
  return memory;
}

void Runtime::pin(void* memory, size_t size) const {
  if (!register_host || !unregister_host) {
    throw std::runtime_error("this CANN has no aclrtHostRegisterV2");
  }
  const CallersContext restored(*this);
  check("aclrtSetDevice", set_device(device));
  check("aclrtHostRegisterV2", register_host(memory, size, kRegisterPinned));
}

void Runtime::give_back(Error (*release)(void*), void* memory) const {
  if (!release) return;
  const CallersContext restored(*this);
  set_device(device);
  release(memory);
}

void Copies::add(uintptr_t to_address, uintptr_t from_address, size_t size) {
  void* const destination = reinterpret_cast<void*>(to_address);
  void* const source = reinterpret_cast<void*>(from_address);
  if ((to_address | from_address) % kStreamAlignment) {
    unaligned.push_back({destination, source, size});
  } else {
    to.push_back(destination);
    from.push_back(source);
    sizes.push_back(size);
  }
}

Stream::Stream(std::shared_ptr<Runtime> runtime, int32_t timeout_ms)
    : runtime_(std::move(runtime)), timeout_ms_(timeout_ms) {
  if (timeout_ms <= 0) throw std::invalid_argument("timeout_ms must be positive");
}

void Stream::run(Copies& copies, Kind kind) {
  if (copies.sizes.empty() && copies.unaligned.empty()) return;
  const CallersContext restored(*runtime_);
  try {
    enter();
    enqueue(copies, kind);
    check("aclrtSynchronizeStreamWithTimeout", runtime_->synchronize(handle_, timeout_ms_));
    // These have no timeout, so they wait until the stream has shown that the device answers.
    for (const auto& [to, from, size] : copies.unaligned) {
      check("aclrtMemcpy", runtime_->copy_now(to, size, from, size, kind));
    }
  } catch (...) {
    discard();
    throw;
  }
}

void Stream::enter() {
  if (context_) return check("aclrtSetCurrentContext", runtime_->set_context(context_));
  void *context = nullptr, *stream = nullptr;
  check("aclrtCreateContext", runtime_->create_context(&context, runtime_->device));
  context_ = context;  // It is now current as well.
  check("aclrtCreateStream", runtime_->create_stream(&stream));
  handle_ = stream;
  // A stream that halts at a failed task can never seem to have finished.
  const Error error = runtime_->set_failure_mode(handle_, kStopOnFailure);
  if (error != kUnsupported) check("aclrtSetStreamFailureMode", error);
}

void Stream::enqueue(Copies& copies, Kind kind) {
  const bool load = kind == Kind::kHostToDevice;
  void** to = copies.to.data();
  void** from = copies.from.data();
  size_t* sizes = copies.sizes.data();
  const Location host{0, Place::kHost};
  const Location device{static_cast<uint32_t>(runtime_->device), Place::kDevice};
  BatchAttr attr{load ? device : host, load ? host : device, {}};

  const size_t total = copies.sizes.size();
  size_t at = 0;
  // A batch must have the host at one end.
  while (at < total && runtime_->batches && kind != Kind::kDeviceToDevice) {
    const size_t count = std::min(kMaxBatch, total - at);
    size_t first = 0, failed = 0;
    const Error error = runtime_->copy_batch(to + at, sizes + at, from + at, sizes + at, count,
                                             &attr, &first, 1, &failed, handle_);
    if (error == kUnsupported) {
      runtime_->batches = false;
    } else {
      check("aclrtMemcpyBatchAsync", error);
      at += count;
    }
  }
  for (; at < total; ++at) {
    check("aclrtMemcpyAsync",
          runtime_->copy_one(to[at], sizes[at], from[at], sizes[at], kind, handle_));
  }
}

// The caller is about to reuse the blocks and buffers, so queued copies are dropped where the
// chip can do that, and otherwise waited for, however long they take. Destroying a stream also
// waits for its tasks, should the first wait end early. A context that has failed stays so, and the
// next copy gets a new one.
void Stream::discard() {
  if (handle_) {
    if (runtime_->abort_stream) runtime_->abort_stream(handle_);
    runtime_->synchronize(handle_, kForever);
    runtime_->destroy_stream(handle_);
  }
  if (context_) runtime_->destroy_context(context_);
  context_ = handle_ = nullptr;
}

}  // namespace kvpool::acl

// Copies within an Ascend NPU, and between it and pinned host memory. ACL is found with dlopen, so
// building needs no CANN and one wheel serves hosts with and without it. _acl.pyi documents the
// classes.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace kvpool::acl {

// What we use of CANN's acl_rt.h and rt_error_codes.h.
using Error = int;
constexpr Error kUnsupported = 207000, kStreamTimeout = 507046;
constexpr uint32_t kRegisterPinned = 0x10000000;
constexpr uint64_t kStopOnFailure = 1;
enum class Kind : int { kHostToDevice = 1, kDeviceToHost = 2, kDeviceToDevice = 3 };
enum class MallocPolicy : int { kHugePagesFirst = 0 };
enum class Place : int { kHost = 0, kDevice = 1 };
struct Location {
  uint32_t id;
  Place type;
};
struct BatchAttr {
  Location dst, src;
  uint8_t reserved[16];
};
static_assert(sizeof(BatchAttr) == 32);

// One library's functions, for one device. Threads may share it.
//
// Memory belongs to the device and not to a context, and taking it queues no task that could fail.
// So that is done in the device's default context, which also keeps the device open.
struct Runtime {
  Runtime(const std::vector<std::string>& libraries, int32_t device);
  void* allocate(size_t size) const;
  void* allocate_on_device(size_t size) const;
  void pin(void* memory, size_t size) const;
  // Undoes one of those three, with `free_host`, `free_device` or `unregister_host`. Never throws.
  void give_back(Error (*release)(void*), void* memory) const;

  const int32_t device;
  std::string name;
  Error (*set_device)(int32_t);
  Error (*create_context)(void**, int32_t);
  Error (*destroy_context)(void*);
  Error (*get_context)(void**);
  Error (*set_context)(void*);
  Error (*malloc_host)(void**, size_t);
  Error (*free_host)(void*);
  Error (*malloc_device)(void**, size_t, MallocPolicy);
  Error (*free_device)(void*);
  Error (*create_stream)(void**);
  Error (*set_failure_mode)(void*, uint64_t);
  Error (*destroy_stream)(void*);
  Error (*synchronize)(void*, int32_t);
  Error (*copy_one)(void*, size_t, const void*, size_t, Kind, void*);
  Error (*copy_now)(void*, size_t, const void*, size_t, Kind);
  // These two are null in an older CANN, and answer kUnsupported on an older chip.
  Error (*abort_stream)(void*);
  Error (*copy_batch)(void**, size_t*, void**, size_t*, size_t, BatchAttr*, size_t*, size_t,
                      size_t*, void*);
  std::atomic<bool> batches;
  // These two are null in an older CANN as well.
  Error (*register_host)(void*, uint64_t, uint32_t);
  Error (*unregister_host)(void*);
};

// Contiguous copies. A stream takes only addresses that are aligned to 64 bytes.
struct Copies {
  struct Unaligned {
    void *to, *from;
    size_t size;
  };

  void add(uintptr_t to_address, uintptr_t from_address, size_t size);

  // The aligned copies, in the parallel arrays that ACL takes.
  std::vector<void*> to, from;
  std::vector<size_t> sizes;
  std::vector<Unaligned> unaligned;
};

// For one thread. It is not destroyed at exit, when ACL may already be finalised.
//
// Each has a context to itself. A failed task fails all later work in a context that stops on
// failure, and torch_npu makes the default context, where the model runs, one of those.
class Stream {
 public:
  Stream(std::shared_ptr<Runtime> runtime, int32_t timeout_ms);

  // Whether it returns or throws, no copy is left that could still land.
  void run(Copies& copies, Kind kind);

 private:
  void enter();
  void enqueue(Copies& copies, Kind kind);
  void discard();

  std::shared_ptr<Runtime> runtime_;
  int32_t timeout_ms_;
  void* context_ = nullptr;
  void* handle_ = nullptr;
};

}  // namespace kvpool::acl

// The Python face of the copy engine; _copy.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <limits>
#include <string>

#include "cut.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvpool {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8);

std::atomic<const Kernel*> chosen;

// Holds an object's contiguous memory, so that it is neither freed nor resized meanwhile.
class View {
 public:
  View(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) == 0) return;
    if (!PyErr_ExceptionMatches(PyExc_BufferError)) throw nb::python_error();
    PyErr_Clear();
    throw nb::value_error(flags & PyBUF_WRITABLE ? "a buffer must be contiguous and writable"
                                                 : "a buffer must be contiguous");
  }
  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View() { PyBuffer_Release(&view_); }

  uint8_t* data() const { return static_cast<uint8_t*>(view_.buf); }
  size_t size() const { return view_.len; }

 private:
  Py_buffer view_;
};

// nanobind would report a number that is out of range as a TypeError that names nothing.
template <class T = size_t>
T number(const char* name, nb::handle value) {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid()) throw nb::python_error();
  T result;
  if (nb::try_cast(index, result)) return result;
  throw std::invalid_argument(std::string(name) + " " + nb::str(index).c_str() +
                              " is out of range");
}

template <class T = size_t>
std::vector<T> numbers(const char* name, nb::handle values) {
  std::vector<T> result;
  for (nb::handle value : values) result.push_back(number<T>(name, value));
  return result;
}

void make_region(Region* self, nb::handle address, nb::handle size, nb::handle block_stride,
                 const std::vector<std::pair<nb::object, nb::object>>& pairs, nb::handle token_axis,
                 nb::handle first_token) {
  std::vector<Axis> axes;
  for (const auto& [count, stride] : pairs) {
    axes.push_back({number("count", count), number("stride", stride)});
  }
  new (self) Region(number("address", address), number("size", size),
                    number("block_stride", block_stride), std::move(axes),
                    number<int>("token_axis", token_axis), number("first_token", first_token));
}

template <Direction direction>
std::vector<uint32_t> copy(const Cut& cut, nb::handle blocks, nb::handle tokens, nb::handle objects,
                           nb::handle seeds) {
  const auto block_ids = numbers("block", blocks), counts = numbers("tokens", tokens);
  auto checksums = numbers<uint32_t>("seed", seeds);
  std::deque<View> views;
  std::vector<Buffer> buffers;
  for (nb::handle object : objects) {
    if (object.is_none()) {
      buffers.push_back({true, nullptr, 0, 0});
    } else {
      const View& view = views.emplace_back(
          object, direction == Direction::kGather ? PyBUF_WRITABLE : PyBUF_SIMPLE);
      buffers.push_back({false, view.data(), view.size(), 0});
    }
  }
  if (checksums.size() != buffers.size()) throw nb::value_error("each buffer needs one seed");
  nb::gil_scoped_release released;
  for (size_t i = 0; i < buffers.size(); ++i) buffers[i].checksum = checksums[i];
  cut.copy(*chosen, direction, block_ids, counts, buffers);
  for (size_t i = 0; i < buffers.size(); ++i) checksums[i] = buffers[i].checksum;
  return checksums;
}

void zero(const Cut& cut, nb::handle blocks) {
  const auto block_ids = numbers("block", blocks);
  nb::gil_scoped_release released;
  cut.zero(block_ids);
}

uint32_t checksum(nb::handle data, nb::handle seed) {
  const uint32_t crc = ~number<uint32_t>("seed", seed);
  const View view(data, PyBUF_SIMPLE);
  nb::gil_scoped_release released;
  return ~chosen.load()->checksum(crc, view.data(), view.size());
}

nb::bytes pack_tokens(nb::handle tokens) {
  std::vector<uint32_t> out;
  for (nb::handle token : tokens) out.push_back(PyLong_AsUnsignedLongMask(token.ptr()));
  if (PyErr_Occurred()) throw nb::python_error();
  return nb::bytes(out.data(), out.size() * 4);
}

}  // namespace
}  // namespace kvpool

NB_MODULE(_copy, m) {
  using namespace kvpool;
  chosen = &kernels().front();
  nb::set_leak_warnings(false);  // Daemon threads may still hold a Cut at exit.

  nb::class_<Region>(m, "Region")
      .def("__init__", make_region, "address"_a, "size"_a, "block_stride"_a, "axes"_a,
           "token_axis"_a = -1, "first_token"_a = 0);
  nb::class_<Cut>(m, "Cut")
      .def(
          "__init__",
          [](Cut* self, std::vector<std::vector<Region>> objects, nb::handle num_blocks) {
            new (self) Cut(std::move(objects), number("num_blocks", num_blocks));
          },
          "objects"_a, "num_blocks"_a)
      .def(
          "sizes",
          [](const Cut& cut, nb::handle tokens) { return cut.sizes(number("tokens", tokens)); },
          "tokens"_a)
      .def(
          "runs",
          [](const Cut& cut, nb::handle block, nb::handle tokens) {
            return cut.runs(number("block", block), number("tokens", tokens));
          },
          "block"_a, "tokens"_a)
      .def("gather", copy<Direction::kGather>, "blocks"_a, "tokens"_a, "buffers"_a, "seeds"_a)
      .def("scatter", copy<Direction::kScatter>, "blocks"_a, "tokens"_a, "buffers"_a, "seeds"_a)
      .def("zero", zero, "blocks"_a);
  m.def("checksum", checksum, "data"_a, "seed"_a = 0);
  m.def("pack_tokens", pack_tokens, "tokens"_a);
  m.def("kernel", [] { return chosen.load()->name; });
}

// The Python face of the arena; _arena.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <system_error>
#include <thread>

#include "arena/arena.h"
#include "arena/writer.h"
#include "python_support.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvpool::arena {
namespace {

using Keys = std::vector<std::string>;
using Place = std::tuple<int64_t, uint64_t, uint64_t>;  // A record or a code, an offset and a size.

constexpr int64_t kAbsent = -1, kNeedless = -2, kNoRoom = -3;

constexpr int kMaxRepairs = 3;  // In one call. More would mean that the damage goes on.

// Calls `work` with the lock until it returns true, and lets other writers in between. After
// Damage, the next turn builds the index anew, so `work` must be able to go on from anywhere.
template <class Work>
void take_turns(Arena& arena, double timeout_s, Work work) {
  using Clock = Writer::Clock;
  const std::chrono::duration<double> timeout(timeout_s);
  const auto deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
  for (int num_repairs = 0;;) {
    try {
      Writer writer(arena, deadline);
      if (writer.end_due_pins() && work(writer)) return;
    } catch (const Damage& damage) {
      ++arena.num_repairs;
      if (++num_repairs <= kMaxRepairs) continue;
      throw std::system_error(EIO, std::generic_category(), damage.what());
    }
    if (Clock::now() > deadline) {
      throw std::system_error(ETIMEDOUT, std::generic_category(), "the arena is catching up");
    }
    std::this_thread::sleep_for(Writer::kLongestPause);
  }
}

template <class Work>
void take_turn(Arena& arena, double timeout_s, Work work) {
  take_turns(arena, timeout_s, [&](Writer& writer) {
    work(writer);
    return true;
  });
}

// Records that a call holds so far. They are released if it throws.
struct Held {
  explicit Held(Arena& of) : arena(of) {}
  Held(const Held&) = delete;
  ~Held() {
    for (const Id id : ids) arena.release(id);
  }
  Arena& arena;
  std::vector<Id> ids;
};

// Of a record that is held. If damage has just left it none, it is released.
Place place_of(Arena& arena, Id id, int64_t otherwise) {
  if (const auto extent = arena.extent_of(id)) return {id, extent->offset, extent->size};
  arena.release(id);
  return {otherwise, 0, 0};
}

void check_column(const Keys& keys, size_t size) {
  if (size != keys.size()) throw std::invalid_argument("each key needs one size and one time");
}

std::vector<bool> exists(const Arena& arena, const Keys& keys) {
  std::vector<bool> found;
  for (const std::string& key : keys) found.push_back(arena.find(key) != kNone);
  return found;
}

void touch(Arena& arena, const Keys& keys, const std::vector<int64_t>& used_ns) {
  check_column(keys, used_ns.size());
  for (size_t i = 0; i < keys.size(); ++i) arena.touch(keys[i], used_ns[i]);
}

std::vector<Place> hold(Arena& arena, const Keys& keys) {
  std::vector<Place> places;
  for (const std::string& key : keys) {
    const Id id = arena.hold(key);
    places.push_back(id == kNone ? Place{kAbsent, 0, 0} : place_of(arena, id, kAbsent));
  }
  return places;
}

std::vector<Place> reserve(Arena& arena, const Keys& keys, const std::vector<uint64_t>& sizes,
                           const std::vector<int64_t>& used_ns, double timeout_s,
                           std::optional<double> share) {
  check_column(keys, sizes.size());
  check_column(keys, used_ns.size());
  std::vector<Place> places;
  Held held(arena);
  take_turns(arena, timeout_s, [&](Writer& writer) {
    for (const auto [result, id] : writer.reserve(keys, sizes, used_ns, places.size(), share)) {
      const int64_t code = result == Reservation::kNeedless ? kNeedless : kNoRoom;
      places.push_back(id == kNone ? Place{code, 0, 0} : place_of(arena, id, kNoRoom));
      if (std::get<0>(places.back()) == id) held.ids.push_back(id);
    }
    return places.size() == keys.size();
  });
  held.ids.clear();
  return places;
}

// Without the lock, which saves need meanwhile. Whatever stops it, `wipe_leftovers` does the rest.
void wipe_and_free(Held& held, double timeout_s) {
  const std::vector<Id> ids = std::exchange(held.ids, {});
  if (ids.empty()) return;
  for (const Id id : ids) {
    held.arena.wipe(id);
    held.arena.release(id);
  }
  take_turn(held.arena, timeout_s, [&](Writer& writer) { writer.free_wiped(ids); });
}

size_t remove_keys(Arena& arena, const Keys& keys, double timeout_s) {
  Held to_wipe(arena);
  size_t num_removed = 0, num_done = 0;
  take_turn(arena, timeout_s, [&](Writer& writer) {
    for (; num_done < keys.size(); ++num_done) {
      num_removed += writer.remove(keys[num_done], to_wipe.ids);
    }
  });
  wipe_and_free(to_wipe, timeout_s);
  return num_removed;
}

std::vector<std::tuple<Id, uint64_t, uint64_t>> leftovers(const Arena& arena) {
  std::vector<std::tuple<Id, uint64_t, uint64_t>> found;
  for (Id id = kFirstObject, end = arena.end_id(); id < end; ++id) {
    const Record& record = arena.record(id);
    const State state = record.state;
    if (state == State::kRetired || state == State::kWriting) {
      found.emplace_back(id, record.offset, record.hash);
    }
  }
  return found;
}

void wipe_leftovers(Arena& arena, double timeout_s) {
  const auto found = leftovers(arena);
  if (found.empty()) return;
  Held to_wipe(arena);
  take_turn(arena, timeout_s, [&](Writer& writer) {
    for (const auto& each : found) writer.take_leftover(std::get<0>(each), to_wipe.ids);
  });
  wipe_and_free(to_wipe, timeout_s);
}

bool wipe_gaps(Arena& arena, double timeout_s) {
  uint64_t wipe = 0;
  take_turn(arena, timeout_s, [&](Writer& writer) { wipe = writer.begin_wipe(); });
  while (true) {
    Held to_wipe(arena);
    WipeProgress progress = WipeProgress::kLost;
    take_turn(arena, timeout_s,
              [&](Writer& writer) { progress = writer.take_stains(wipe, to_wipe.ids); });
    const bool was_zeroed_under_lock = to_wipe.ids.empty();
    wipe_and_free(to_wipe, timeout_s);
    if (progress != WipeProgress::kUnfinished) return progress == WipeProgress::kFinished;
    if (was_zeroed_under_lock) std::this_thread::sleep_for(Writer::kLongestPause);
  }
}

void audit(Arena& arena, Id first, Id end, double timeout_s) {
  take_turn(arena, timeout_s, [&](Writer& writer) { writer.audit(first, end); });
}

std::vector<std::pair<std::string, uint64_t>> entries(Arena& arena, Id first, Id end) {
  std::vector<std::pair<std::string, uint64_t>> found;
  for (Id id = std::max(first, kFirstObject); id < std::min(end, arena.num_records()); ++id) {
    const Record& record = arena.record(id);
    if (record.state != State::kStored) continue;
    if (arena.hold(id) && arena.can_be_found(id)) found.emplace_back(arena.key_of(id), record.size);
    arena.release(id);
  }
  return found;
}

std::vector<std::pair<int64_t, bool>> ages(const Arena& arena, const Keys& keys) {
  std::vector<std::pair<int64_t, bool>> found;
  for (const std::string& key : keys) {
    const Id id = arena.find(key);
    const int64_t age = id == kNone ? 0 : arena.record(id).used_ns.load();
    found.emplace_back(age % kPinned, age >= kPinned);
  }
  return found;
}

std::vector<int64_t> expiries(const Arena& arena, const Keys& stems) {
  std::vector<int64_t> found;
  for (const std::string& stem : stems) found.push_back(arena.latest_expiry(stem));
  return found;
}

Keys expired(Arena& arena, int64_t as_of_ms) {
  const auto is_due = [&](Id id) {
    const int64_t expires_ms = KeyParts(arena.key_of(id)).expires_ms;
    return expires_ms >= 0 && expires_ms <= as_of_ms;
  };
  Keys keys;
  for (Id id = kFirstObject, end = arena.end_id(); id < end; ++id) {
    if (arena.record(id).state != State::kStored || !is_due(id)) continue;
    if (arena.hold(id) && is_due(id) && arena.can_be_found(id)) keys.emplace_back(arena.key_of(id));
    arena.release(id);
  }
  return keys;
}

std::vector<int64_t> pin(Arena& arena, const Keys& keys, int64_t until_ns, double max_share,
                         double timeout_s) {
  std::vector<PinResult> results;
  take_turn(arena, timeout_s,
            [&](Writer& writer) { results = writer.pin(keys, until_ns, max_share); });
  std::vector<int64_t> codes;
  for (const PinResult result : results) {
    const int64_t failure = result == PinResult::kAbsent ? kAbsent : kNoRoom;
    codes.push_back(result == PinResult::kTaken ? 0 : failure);
  }
  return codes;
}

void pass_pins(Arena& arena, const Keys& keys, const Keys& heirs, double timeout_s) {
  if (heirs.size() != keys.size()) throw std::invalid_argument("each key needs one heir");
  take_turn(arena, timeout_s, [&](Writer& writer) {
    for (size_t i = 0; i < keys.size(); ++i) writer.pass_pin(keys[i], heirs[i]);
  });
}

template <void (Arena::*method)(Id)>
void for_each(Arena& arena, const std::vector<Id>& records) {
  for (const Id id : records) (arena.*method)(id);
}

void raise_os_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

}  // namespace
}  // namespace kvpool::arena

NB_MODULE(_arena, m) {
  using namespace kvpool::arena;
  // The other calls never wait, and take less time than it may take to get the GIL back.
  using Unlocked = nb::call_guard<kvpool::WithoutGil>;
  nb::set_leak_warnings(false);  // Daemon threads may still hold an Arena at exit.
  nb::register_exception_translator(raise_os_error);
  m.attr("VERSION") = kVersion;
  m.attr("ALIGNMENT_BYTES") = kObjectAlignment;
  m.attr("FOREVER_NS") = kForever;
  m.attr("ABSENT") = kAbsent;
  m.attr("NEEDLESS") = kNeedless;
  m.attr("NO_ROOM") = kNoRoom;

  m.def("file_bytes", [](uint64_t capacity) { return Layout(capacity).end; }, "capacity"_a);
  m.def("format", Arena::format, "file"_a, "capacity"_a);
  m.def("capacity_of", Arena::capacity_of, "file"_a);
  nb::class_<Arena>(m, "Arena", nb::is_weak_referenceable())
      .def(nb::init<int>(), "file"_a)
      .def_prop_ro("address",
                   [](const Arena& arena) { return reinterpret_cast<uintptr_t>(arena.data()); })
      .def_prop_ro("capacity", &Arena::capacity)
      .def_prop_ro("used_bytes", &Arena::used_bytes)
      .def_prop_ro("end_record", &Arena::end_id)
      .def_prop_ro("num_records", &Arena::num_records)
      .def_prop_ro("num_repairs", [](const Arena& arena) { return arena.num_repairs.load(); })
      .def_prop_ro("evicted_bytes", [](const Arena& arena) { return arena.evicted_bytes.load(); })
      .def("populate", &Arena::populate, Unlocked())
      .def("close_after_fork", &Arena::close_after_fork)
      .def("exists", exists, "keys"_a)
      .def("touch", touch, "keys"_a, "used_ns"_a)
      .def("hold", hold, "keys"_a)
      .def("publish", for_each<&Arena::publish>, "records"_a)
      .def("release", for_each<&Arena::release>, "records"_a)
      .def("entries", entries, "first_record"_a, "end_record"_a)
      .def("ages", ages, "keys"_a)
      .def("expiries", expiries, "stems"_a)
      .def("expired", expired, "as_of_ms"_a, Unlocked())
      .def("pinned_bytes", &Arena::pinned_bytes, "now_ns"_a, Unlocked())
      .def("pin", pin, "keys"_a, "until_ns"_a, "max_share"_a, "timeout_s"_a, Unlocked())
      .def("reserve", reserve, "keys"_a, "sizes"_a, "used_ns"_a, "timeout_s"_a,
           "share"_a = nb::none(), Unlocked())
      .def("pass_pins", pass_pins, "keys"_a, "heirs"_a, "timeout_s"_a, Unlocked())
      .def("leftovers", leftovers, Unlocked())
      .def("audit", audit, "first_record"_a, "end_record"_a, "timeout_s"_a, Unlocked())
      .def("wipe_gaps", wipe_gaps, "timeout_s"_a, Unlocked())
      .def("wipe_leftovers", wipe_leftovers, "timeout_s"_a, Unlocked())
      .def("remove", remove_keys, "keys"_a, "timeout_s"_a, Unlocked());
}

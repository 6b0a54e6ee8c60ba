// Making one gap that is large enough, among objects of any sizes.
//
// An object is contiguous, and takes the smallest gap that fits. Among objects of one size, the
// order of eviction is exact. A pin goes only if nothing else is left and the free bytes are too
// few, so an object that fits between no two pins is refused.
#include <deque>

#include "arena/writer.h"

namespace kvpool::arena {
namespace {

// Eviction keeps strictly to the order of `used_ns` until, beside the room that it needs, one part
// in so many of the arena lies free in gaps that are too small.
constexpr uint64_t kSlackParts = 16;
// It then compares so many rows of neighbours, or as many as it finds among so many records.
constexpr size_t kRowsToCompare = 8, kMaxRecordsToSearch = 16384;

}  // namespace

// Neighbours, in order of offset.
struct Writer::Row {
  std::vector<Id> ids;
  int64_t youngest = kForever;
};

// kReserved once there are a gap of `room` and a free record.
Reservation::Result Writer::make_room(std::string_view key, uint64_t room, int64_t used_ns) {
  bool has_searched = false;
  uint64_t bytes_in_vain = 0;
  for (bool has_gap; !(has_gap = gaps_.first_after(room) != kNone) || !has_free_record();) {
    const Id oldest = next_victim();
    if (oldest == kNone) return Reservation::kNoRoom;
    if (correct_dates_ahead()) continue;  // Only now has the tree caught up with their order.
    const auto [victim, only] =
        share_ ? choose_by_share(oldest, key, room, used_ns) : Choice{oldest};
    if (victim == kNone) return Reservation::kNeedless;
    // A prefix is dated from its head down, and its tail is of no use without that head.
    if (batch_.count(victim) && age_of(victim) > used_ns) return Reservation::kNeedless;
    const bool is_fragmented = !has_gap && header_.free_bytes >= room;
    if (is_fragmented && age_of(victim) >= kPinned) return Reservation::kNoRoom;
    if (is_fragmented && header_.free_bytes >= room + arena_.capacity() / kSlackParts) {
      if (!has_searched && evict_neighbours(room, used_ns, only)) continue;
      if (only) return Reservation::kNeedless;
      // The oldest objects lie between pins. They go at the usual rate, so that a later search gets
      // further, and an object that is refused costs the others no more than one that is stored.
      has_searched = true;
      if (bytes_in_vain >= room) return Reservation::kNoRoom;
      bytes_in_vain += room_for(arena_.record(victim).size);
    }
    evict(victim);
  }
  return Reservation::kReserved;
}

// To make one gap among smaller objects, eviction in order of age could empty most of the arena.
// This looks around the oldest objects, and evicts only one row: that whose youngest is the oldest.
bool Writer::evict_neighbours(uint64_t room, int64_t used_ns, Tenant* only) {
  const auto next = [&](Id after) {
    if (!only) return next_victim(after);
    if (after != kNone) only->victims.pop_back();
    return oldest_of(*only);
  };
  Row best;
  std::unordered_set<Id> searched;
  size_t num_rows = 0;
  for (Id id = next(kNone); id != kNone && age_of(id) < std::min(best.youngest, kPinned);
       id = next(id)) {
    if (searched.count(id)) continue;
    const std::vector<Id> neighbours = neighbours_of(id, room, used_ns, only);
    searched.insert(neighbours.begin(), neighbours.end());
    Row row = oldest_row(neighbours, room);
    num_rows += !row.ids.empty();
    if (row.youngest < best.youngest) best = std::move(row);
    if (num_rows == kRowsToCompare || searched.size() >= kMaxRecordsToSearch) break;
  }
  for (const Id id : best.ids) evict(id);
  if (only) census_.reset();  // The search has used up its list.
  return !best.ids.empty();
}

// All that could be in one row with this record, in order of offset.
std::vector<Id> Writer::neighbours_of(Id id, uint64_t room, int64_t used_ns, const Tenant* only) {
  const auto may_go = [&](Id each) {
    if (each == kOrigin || is_held(each) || age_of(each) >= kPinned) return false;
    if (only && tenant_of(each) != only) return false;
    return !batch_.count(each) || age_of(each) <= used_ns;
  };
  if (!may_go(id)) return {};
  // The checks in `gap_after` make each step lead further, so these end.
  std::vector<Id> ids = {id};
  for (Id at = links_[id].before; may_go(at); at = links_[at].before) {
    gap_after(at);
    if (end_of(id) - end_of(at) >= room) break;
    ids.push_back(at);
  }
  std::reverse(ids.begin(), ids.end());
  const uint64_t begin = arena_.record(id).offset;
  for (Id at = id; end_of(at) + gap_after(at) - begin < room && may_go(links_[at].after);) {
    ids.push_back(at = links_[at].after);
  }
  return ids;
}

// Of the shortest rows that leave a gap of `room`. It is empty if there is none.
Writer::Row Writer::oldest_row(const std::vector<Id>& neighbours, uint64_t room) const {
  const auto is_enough = [&](size_t first, size_t last) {
    const uint64_t begin = end_of(links_[neighbours[first]].before);
    return end_of(neighbours[last]) + gap_after(neighbours[last]) - begin >= room;
  };
  std::deque<std::pair<size_t, int64_t>> youngest;  // Those that are younger than all after them.
  int64_t best_age = kForever;
  size_t best_first = 0, best_end = 0;
  for (size_t first = 0, last = 0; last < neighbours.size(); ++last) {
    const int64_t age = age_of(neighbours[last]);
    while (!youngest.empty() && youngest.back().second <= age) youngest.pop_back();
    youngest.emplace_back(last, age);
    while (first < last && is_enough(first + 1, last)) {
      if (youngest.front().first == first++) youngest.pop_front();
    }
    if (youngest.front().second < best_age && is_enough(first, last)) {
      best_age = youngest.front().second;
      best_first = first;
      best_end = last + 1;
    }
  }
  return {{neighbours.begin() + best_first, neighbours.begin() + best_end}, best_age};
}

// Also drops the hold of any dead process.
bool Writer::is_held(Id id) {
  for (size_t word = 0; word < kMaxSessions / 64; ++word) {
    for (uint64_t bits = arena_.record(id).holders[word]; bits; bits &= bits - 1) {
      const size_t session = 64 * word + __builtin_ctzll(bits);
      if (known_alive_[session] || arena_.confirm_hold(id, session)) {
        known_alive_[session] = session != arena_.session_;
        return true;
      }
    }
  }
  return false;
}

void Writer::retire(Id id) {
  expect(id >= kFirstObject);
  gap_after(id);  // Its bytes may be zeroed next, so they must be its own.
  gap_after(links_[id].before);
  arena_.record(id).state = State::kRetired;
  batch_.erase(id);
  move_age(id, kOldest);
}

void Writer::evict(Id id) {
  const Record& record = arena_.record(id);
  const bool is_leftover = record.state != State::kStored && !batch_.count(id);
  if (record.state == State::kStored) arena_.evicted_bytes += record.size;
  if (!is_leftover) count_share(id, -1);
  retire(id);
  if (is_held(id)) return;
  // Rare: it was removed under a reader, or never published. A wipe may be waiting for it.
  if (is_leftover && record.key_size != 0) arena_.wipe(id);
  free(id);
}

}  // namespace kvpool::arena

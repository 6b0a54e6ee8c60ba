#include "arena/writer.h"

#include <cstring>
#include <deque>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace kvpool::arena {
namespace {

using Clock = std::chrono::steady_clock;

// The age of room that holds no stored object. It is taken first, once nobody holds it.
constexpr int64_t kOldest = INT64_MIN;
// Eviction keeps strictly to the order of `used_ns` until, beside the room that it needs, one part
// in so many of the arena lies free in gaps that are too small.
constexpr uint64_t kSlackParts = 16;
constexpr std::chrono::microseconds kFirstPause(20), kLongestPause(2000);

uint64_t room_for(uint64_t size) { return round_up(std::max<uint64_t>(size, 1), kObjectAlignment); }

int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

[[noreturn]] void time_out() {
  throw std::system_error(ETIMEDOUT, std::generic_category(),
                          "another process keeps the arena's lock, and may be frozen");
}

}  // namespace

Writer::Writer(Arena& arena, std::chrono::duration<double> timeout)
    : arena_(arena),
      header_(arena.header()),
      stains_(*arena.part<StainIndex>(arena.layout_.stains)),
      links_(arena.part<Links>(arena.layout_.links)),
      gaps_(header_.gaps_root, links_, &Links::gap),
      ages_(header_.ages_root, links_, &Links::age),
      turn_(arena.writing_, std::defer_lock) {
  const auto deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
  if (!turn_.try_lock_until(deadline)) time_out();
  // The kernel's own wait for a lock has no timeout.
  for (auto pause = kFirstPause; !arena.try_lock(Arena::kWritersByte);) {
    if (Clock::now() > deadline) time_out();
    std::this_thread::sleep_for(pause);
    pause = std::min(2 * pause, kLongestPause);
  }
  try {
    const Soundness found = header_.soundness.exchange(Soundness::kUnsound);
    if (found != Soundness::kSound && header_.end_id > kFirstObject) stains_.are_lost = true;
    if (found == Soundness::kUnsound) rebuild();
    end_due_pins();
  } catch (...) {
    arena.unlock(Arena::kWritersByte);
    throw;
  }
}

Writer::~Writer() {
  if (!std::uncaught_exceptions()) header_.soundness = Soundness::kSound;
  arena_.unlock(Arena::kWritersByte);
}

void Writer::rebuild() {
  header_.first_free = header_.gaps_root = header_.ages_root = kNone;
  header_.free_bytes = arena_.capacity();
  links_[kOrigin].before = links_[kOrigin].after = kOrigin;
  gaps_.insert(kOrigin, arena_.capacity());

  std::vector<std::pair<uint64_t, Id>> by_offset;
  for (Id id = kFirstObject; id < header_.end_id; ++id) {
    by_offset.emplace_back(arena_.record(id).offset, id);
  }
  std::sort(by_offset.begin(), by_offset.end());
  for (const auto& [offset, id] : by_offset) {
    Record& record = arena_.record(id);
    const Id last = links_[kOrigin].before;
    const bool fits = offset >= end_of(last) && offset < arena_.capacity() &&
                      record.size <= arena_.capacity() && end_of(id) <= arena_.capacity();
    if (record.state != State::kFree && fits) {
      link(id, last);
    } else {
      record.state = State::kFree;
      links_[id].after = std::exchange(header_.first_free, id);
    }
  }
}

std::vector<Reservation> Writer::reserve(const std::vector<std::string>& keys,
                                         const std::vector<uint64_t>& sizes,
                                         const std::vector<int64_t>& used_ns) {
  std::vector<Reservation> results;
  for (size_t i = 0; i < keys.size(); ++i) {
    results.push_back(reserve_one(keys[i], sizes[i], used_ns[i]));
  }
  // Backwards, since a record that was used twice belongs to the later key.
  for (auto each = results.rbegin(); each != results.rend(); ++each) {
    if (batch_.erase(each->id)) {
      arena_.hold(each->id);
      ages_.move(each->id, kOldest);  // In case it is never published.
    } else if (each->result == Reservation::kReserved) {
      *each = {Reservation::kNeedless};
    }
  }
  return results;
}

Reservation Writer::reserve_one(std::string_view key, uint64_t size, int64_t used_ns) {
  if (arena_.touch(key, used_ns)) return {Reservation::kNeedless};
  if (size > arena_.capacity() || key.size() > kMaxKeyBytes) return {Reservation::kNoRoom};
  const uint64_t room = room_for(size);
  Id before;  // The record that the smallest gap with enough room follows.
  while ((before = gaps_.first_after(room)) == kNone || !has_free_record()) {
    const Id victim = next_victim();
    if (victim == kNone) return {Reservation::kNoRoom};
    // A prefix is dated from its head down, and its tail is of no use without that head.
    if (batch_.count(victim) && age_of(victim) > used_ns) return {Reservation::kNeedless};
    if (before != kNone || header_.free_bytes < room + arena_.capacity() / kSlackParts) {
      evict(victim);
    } else if (!evict_neighbours(room)) {
      return {Reservation::kNoRoom};
    }
  }

  const Stain stain = lift_stain(before);
  const Id id = take_free_record();
  Record& record = arena_.record(id);
  place(id, key, end_of(before), size);
  zero_padding(id);
  record.used_ns = used_ns;
  batch_.insert(id);
  take_entry(record.hash) = id;
  record.state = State::kWriting;
  link(id, before);
  put_stain(id, stain);
  return {Reservation::kReserved, id};
}

bool Writer::remove(std::string_view key, std::vector<Id>& to_wipe) {
  bool was_stored = false;
  for (Id id; (id = arena_.find(key)) != kNone; was_stored = true) {
    retire(id);
    take_leftover(id, to_wipe);
  }
  return was_stored;
}

void Writer::take_leftover(Id id, std::vector<Id>& to_wipe) {
  const State state = arena_.record(id).state;
  if (state != State::kRetired && state != State::kWriting) return;
  // The state again, since its writer may have published it before it let go.
  if (is_held(id) || arena_.record(id).state != state) return;
  retire(id);
  arena_.hold(id);
  to_wipe.push_back(id);
}

// Another writer may have freed a record since its release, and even used it again.
void Writer::free_wiped(const std::vector<Id>& ids) {
  for (const Id id : ids) {
    const Record& record = arena_.record(id);
    if (record.state == State::kRetired && record.key_size == 0 && !is_held(id)) free(id);
  }
}

std::vector<PinResult> Writer::pin(const std::vector<std::string>& keys, int64_t until_ns,
                                   double max_share) {
  std::vector<Id> ids;
  uint64_t new_bytes = 0, new_records = 0;
  for (const std::string& key : keys) {
    const Id id = ids.emplace_back(arena_.find(key));
    if (id == kNone || age_of(id) >= kPinned) continue;
    new_bytes += arena_.record(id).size;
    ++new_records;
  }
  const bool fits = !new_records || pins_fit(new_bytes, new_records, max_share);
  const int64_t pinned_ns = kPinned + std::clamp<int64_t>(until_ns, 0, kForever - kPinned - 1);
  std::vector<PinResult> results;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (ids[i] == kNone) {
      results.push_back(PinResult::kAbsent);
    } else if (fits || age_of(ids[i]) >= kPinned) {
      arena_.touch(keys[i], pinned_ns);
      ages_.move(ids[i], age_of(ids[i]));
      results.push_back(PinResult::kTaken);
    } else {
      results.push_back(PinResult::kNoRoom);
    }
  }
  return results;
}

void Writer::pass_pin(std::string_view key, std::string_view heir) {
  const Id from = arena_.find(key), to = arena_.find(heir);
  if (from == kNone || to == kNone || from == to || age_of(from) < kPinned) return;
  arena_.touch(heir, arena_.record(from).used_ns.exchange(now_ns()));
  for (const Id id : {from, to}) ages_.move(id, age_of(id));
}

// An object then counts as last used when its pin ended. The tree has pins in order of their ends.
void Writer::end_due_pins() {
  const int64_t due = kPinned + now_ns();
  for (Id id; (id = ages_.first_after(kPinned)) != kNone && ages_.rank(id) <= due;) {
    std::atomic<int64_t>& used_ns = arena_.record(id).used_ns;
    if (used_ns >= kPinned && used_ns <= due) used_ns -= kPinned;
    ages_.move(id, age_of(id));
  }
}

bool Writer::pins_fit(uint64_t num_bytes, uint64_t num_records, double max_share) const {
  for (Id id = ages_.first_after(kPinned); id != kNone && ages_.rank(id) != kForever;
       id = ages_.first_after(ages_.rank(id), id)) {
    num_bytes += arena_.record(id).size;
    ++num_records;
  }
  return num_bytes <= max_share * arena_.capacity() &&
         num_records <= max_share * arena_.layout_.num_records;
}

uint64_t Writer::end_of(Id id) const {
  return id == kOrigin ? 0 : arena_.record(id).offset + room_for(arena_.record(id).size);
}

uint64_t Writer::gap_after(Id id) const {
  const Id next = links_[id].after;
  return (next == kOrigin ? arena_.capacity() : arena_.record(next).offset) - end_of(id);
}

// The record is free, and stays so.
void Writer::place(Id id, std::string_view key, uint64_t offset, uint64_t size) {
  Record& record = arena_.record(id);
  record.offset = offset;
  record.size = size;
  record.hash = Arena::hash_of(key);
  record.key_size = key.size();
  std::memcpy(record.key, key.data(), key.size());
}

void Writer::link(Id id, Id before) {
  links_[id].before = before;
  links_[id].after = std::exchange(links_[before].after, id);
  links_[links_[id].after].before = id;
  gaps_.move(before, gap_after(before));
  gaps_.insert(id, gap_after(id));
  ages_.insert(id, age_of(id));
  header_.free_bytes -= room_for(arena_.record(id).size);
}

void Writer::free(Id id) {
  Record& record = arena_.record(id);
  const Id before = links_[id].before, after = links_[id].after;
  Stain stain = lift_stain(before).joined(lift_stain(id));
  if (record.key_size != 0) stain = stain.joined({record.offset, end_of(id), stains_.num_wipes});
  record.state = State::kFree;
  std::memset(record.key, 0, kMaxKeyBytes);
  for (std::atomic<Id>& entry : arena_.bucket(record.hash).entries) {
    if (entry == id) entry = kNone;
  }
  links_[before].after = after;
  links_[after].before = before;
  gaps_.erase(id);
  gaps_.move(before, gap_after(before));
  put_stain(before, stain);
  ages_.erase(id);
  header_.free_bytes += room_for(record.size);
  links_[id].after = std::exchange(header_.first_free, id);
}

bool Writer::has_free_record() const {
  return header_.first_free != kNone || header_.end_id < arena_.layout_.num_records;
}

Id Writer::take_free_record() {
  if (header_.first_free == kNone) return header_.end_id++;
  return std::exchange(header_.first_free, links_[header_.first_free].after);
}

// A bucket has two keys on average when every record is in use, so it is next to never full.
std::atomic<Id>& Writer::take_entry(uint64_t hash) {
  Bucket& bucket = arena_.bucket(hash);
  std::atomic<Id>* oldest = bucket.entries;
  for (std::atomic<Id>& entry : bucket.entries) {
    if (entry < kFirstObject || entry >= header_.end_id) return entry;
    const Record& record = arena_.record(entry);
    const bool is_live = record.state == State::kWriting || record.state == State::kStored;
    if (!is_live || &arena_.bucket(record.hash) != &bucket) return entry;
    if (age_of(entry) < age_of(*oldest)) oldest = &entry;
  }
  retire(*oldest);
  return *oldest;
}

int64_t Writer::age_of(Id id) const {
  const Record& record = arena_.record(id);
  return record.state == State::kStored || batch_.count(id) ? record.used_ns.load() : kOldest;
}

// Also drops all the holds of any dead process that it comes across.
bool Writer::is_held(Id id) {
  for (size_t word = 0; word < kMaxSessions / 64; ++word) {
    for (uint64_t bits = arena_.record(id).holders[word]; bits; bits &= bits - 1) {
      const size_t session = 64 * word + __builtin_ctzll(bits);
      if (session == arena_.session_ || known_alive_[session]) return true;
      if (!arena_.try_take_session(session)) {
        known_alive_.set(session);
        return true;
      }
      arena_.unlock(session);
    }
  }
  return false;
}

// The oldest record that nobody holds. `touch` and `publish` take no lock, and so leave the tree as
// it is. They only ever make an object younger, so it is enough to move it when its turn comes.
Id Writer::next_victim() {
  int64_t rank = kOldest;
  for (Id id = kNone; (id = ages_.first_after(rank, id)) != kNone;) {
    rank = ages_.rank(id);
    if (rank == kForever) break;
    if (is_held(id)) continue;  // First, since its writer may publish it until then.
    const int64_t age = age_of(id);
    if (age <= rank) return id;
    ages_.move(id, age);
  }
  return kNone;
}

void Writer::retire(Id id) {
  arena_.record(id).state = State::kRetired;
  batch_.erase(id);
  ages_.move(id, kOldest);
}

void Writer::evict(Id id) {
  const Record& record = arena_.record(id);
  const bool is_leftover = record.state != State::kStored && !batch_.count(id);
  retire(id);
  if (is_held(id)) return;
  // Rare: it was removed under a reader, or never published. A wipe may be waiting for it.
  if (is_leftover && record.key_size != 0) arena_.wipe(id);
  free(id);
}

// To make one gap of `size` among smaller objects, eviction in order of age could empty most of
// the arena. This evicts only one row of neighbours: that whose youngest is the oldest.
bool Writer::evict_neighbours(uint64_t size) {
  struct Member {
    Id id;
    int64_t age;
  };
  std::deque<Member> row;       // In order of offset.
  std::deque<Member> youngest;  // Those of `row` that are younger than all after them.
  const auto room_without = [&](Id first, Id last) {
    return end_of(last) + gap_after(last) - end_of(links_[first].before);
  };
  Id best_first = kNone, best_last = kNone;
  int64_t best_age = 0;
  for (Id id = links_[kOrigin].after; id != kOrigin; id = links_[id].after) {
    if (is_held(id) || age_of(id) == kForever) {
      row.clear();
      youngest.clear();
      continue;
    }
    row.push_back({id, age_of(id)});
    while (!youngest.empty() && youngest.back().age <= row.back().age) youngest.pop_back();
    youngest.push_back(row.back());
    while (row.size() > 1 && room_without(row[1].id, id) >= size) {
      if (youngest.front().id == row.front().id) youngest.pop_front();
      row.pop_front();
    }
    const bool is_better = best_first == kNone || youngest.front().age < best_age;
    if (is_better && room_without(row.front().id, id) >= size) {
      best_first = row.front().id;
      best_last = id;
      best_age = youngest.front().age;
    }
  }
  if (best_first == kNone) return false;
  for (Id id = best_first, end = links_[best_last].after; id != end;) {
    evict(std::exchange(id, links_[id].after));
  }
  return true;
}

}  // namespace kvpool::arena

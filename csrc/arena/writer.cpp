#include "arena/writer.h"

#include <cstring>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace kvpool::arena {
namespace {

constexpr std::chrono::microseconds kFirstPause(20);

[[noreturn]] void time_out() {
  throw std::system_error(ETIMEDOUT, std::generic_category(),
                          "another process keeps the arena's lock, and may be frozen");
}

}  // namespace

Writer::Writer(Arena& arena, Clock::time_point deadline)
    : arena_(arena),
      header_(arena.header()),
      stains_(*arena.part<StainIndex>(arena.layout_.stains)),
      pins_(*arena.part<PinSums>(arena.layout_.pins)),
      links_(arena.part<Links>(arena.layout_.links), arena.num_records()),
      gaps_(header_.gaps_root, links_, &Links::gap),
      ages_(header_.ages_root, links_, &Links::age),
      turn_(arena.writing_, std::defer_lock) {
  if (!turn_.try_lock_until(deadline)) time_out();
  // The kernel's own wait for a lock has no timeout.
  for (auto pause = kFirstPause; !arena.try_lock(Arena::kWritersByte);) {
    if (Clock::now() > deadline) time_out();
    std::this_thread::sleep_for(pause);
    pause = std::min(2 * pause, kLongestPause);
  }
  now_ns_ = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  try {
    const Soundness found = header_.soundness.exchange(Soundness::kUnsound);
    if (found != Soundness::kSound && found != Soundness::kWithoutStains) rebuild();
    if (found != Soundness::kSound && header_.end_id > kFirstObject) stains_.are_lost = true;
    if (found != Soundness::kSound || !pins_.is_sealed()) recount_pins();
    restore_header();
  } catch (...) {
    arena.unlock(Arena::kWritersByte);
    throw;
  }
}

Writer::~Writer() {
  if (!std::uncaught_exceptions()) header_.soundness = Soundness::kSound;
  arena_.unlock(Arena::kWritersByte);
}

std::vector<Reservation> Writer::reserve(const std::vector<std::string>& keys,
                                         const std::vector<uint64_t>& sizes,
                                         const std::vector<int64_t>& used_ns, size_t first,
                                         std::optional<double> share) {
  share_ = share;
  std::vector<Reservation> results;
  try {
    for (size_t i = first; i < keys.size(); ++i) {
      results.push_back(reserve_one(keys[i], sizes[i], used_ns[i]));
    }
  } catch (const TurnIsOver&) {
  }
  for (const Id id : batch_) move_age(id, kOldest);  // In case it is never published.
  // Backwards, since a record that was used twice belongs to the later key.
  for (auto each = results.rbegin(); each != results.rend(); ++each) {
    if (batch_.erase(each->id)) {
      arena_.hold(each->id);
    } else if (each->result == Reservation::kReserved) {
      *each = {Reservation::kNeedless};
    }
  }
  return results;
}

Reservation Writer::reserve_one(std::string_view key, uint64_t size, int64_t used_ns) {
  if (arena_.touch(key, used_ns)) return {Reservation::kNeedless};
  if (size > arena_.capacity() || key.size() > kMaxKeyBytes) return {Reservation::kNoRoom};
  const Reservation::Result result = make_room(key, room_for(size), used_ns);
  if (result != Reservation::kReserved) return {result};

  const Id before = gaps_.first_after(room_for(size));  // The smallest gap that fits follows it.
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
  count_share(id, +1);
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

uint64_t Writer::room_for(uint64_t size) {
  return round_up(std::max<uint64_t>(size, 1), kObjectAlignment);
}

uint8_t* Writer::bytes(uint64_t offset, uint64_t size) const {
  expect(offset <= arena_.capacity() && size <= arena_.capacity() - offset);
  return arena_.data() + offset;
}

uint64_t Writer::end_of(Id id) const {
  if (id == kOrigin) return 0;
  const auto extent = arena_.extent_of(id);
  expect(extent.has_value());
  return extent->offset + room_for(extent->size);
}

uint64_t Writer::measure_gap(Id id) const {
  const Id next = links_[id].after;
  expect(links_[next].before == id && links_[links_[id].before].after == id);
  for (const Id each : {id, next}) {
    expect(each == kOrigin || (arena_.record(each).state != State::kFree && each < header_.end_id));
  }
  const uint64_t begin = end_of(id);
  const uint64_t end = next == kOrigin ? arena_.capacity() : arena_.record(next).offset;
  expect(begin <= end && end <= arena_.capacity());
  return end - begin;
}

// The records, the ring and the tree must agree, so that no one fault puts two objects in a place.
uint64_t Writer::gap_after(Id id) const {
  const uint64_t gap = measure_gap(id);
  expect(gaps_.rank(id) == static_cast<int64_t>(gap));
  return gap;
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
  gaps_.move(before, measure_gap(before));
  gaps_.insert(id, measure_gap(id));
  ages_.insert(id, age_of(id));
  count_pin(id, +1);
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
  gaps_.move(before, measure_gap(before));
  put_stain(before, stain);
  count_pin(id, -1);
  ages_.erase(id);
  header_.free_bytes += room_for(record.size);
  links_[id].after = std::exchange(header_.first_free, id);
}

bool Writer::has_free_record() const {
  return header_.first_free != kNone || header_.end_id < arena_.layout_.num_records;
}

Id Writer::take_free_record() {
  const bool is_new = header_.first_free == kNone;
  const Id id = is_new ? header_.end_id++ : header_.first_free;
  expect(id >= kFirstObject && id < header_.end_id && arena_.record(id).state == State::kFree);
  if (!is_new) header_.first_free = links_[id].after;
  return id;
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

}  // namespace kvpool::arena

// What takes the arena's lock: finding room for objects, and removing them.
//
// Only the records are true. Each change to one is a single store of its state, so a writer may die
// at any instruction. The ring, the trees and the list of free records are derived, and a writer
// that finds them unsound builds them anew.
#pragma once

#include <bitset>
#include <chrono>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "arena/arena.h"
#include "arena/tree.h"

namespace kvpool::arena {

struct Reservation {
  enum Result {
    kReserved,  // The caller holds `id`, fills it, publishes it and releases it.
    kNeedless,  // The key is stored, or a later object of the batch has evicted this one.
    kNoRoom,
  } result;
  Id id = kNone;
};

enum class PinResult { kTaken, kAbsent, kNoRoom };
enum class WipeProgress { kUnfinished, kFinished, kLost };

// Has the lock for as long as it lives.
class Writer {
 public:
  // Throws std::system_error with ETIMEDOUT if another writer keeps the lock for so long.
  Writer(Arena& arena, std::chrono::duration<double> timeout);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer();

  // Evicts as if each object were stored before the next is looked at.
  std::vector<Reservation> reserve(const std::vector<std::string>& keys,
                                   const std::vector<uint64_t>& sizes,
                                   const std::vector<int64_t>& used_ns);
  // Whether the key was stored. Those who hold the object can still read it. If nobody does, it
  // joins `to_wipe`, whose records the caller holds, zeroes with no lock, and gives to `free_wiped`.
  bool remove(std::string_view key, std::vector<Id>& to_wipe);
  // Adds the record to `to_wipe` if it is retired or was never published, and nobody holds it.
  void take_leftover(Id id, std::vector<Id>& to_wipe);
  // The caller has released them.
  void free_wiped(const std::vector<Id>& ids);
  // The number of a new wipe, which is to zero all room that has been freed until now.
  uint64_t begin_wipe();
  // Adds some of that room to `to_wipe`. kLost if a writer has since left the stains unknown.
  WipeProgress take_stains(uint64_t wipe, std::vector<Id>& to_wipe);
  // Keys with no pin yet get one only if all pins then fit in this share of the bytes and records.
  std::vector<PinResult> pin(const std::vector<std::string>& keys, int64_t until_ns,
                             double max_share);
  // Moves the key's pin, if it has one, to the heir, if that is stored.
  void pass_pin(std::string_view key, std::string_view heir);

 private:
  void rebuild();
  Reservation reserve_one(std::string_view key, uint64_t size, int64_t used_ns);

  // Room.
  uint64_t end_of(Id id) const;
  uint64_t gap_after(Id id) const;
  void place(Id id, std::string_view key, uint64_t offset, uint64_t size);
  void link(Id id, Id before);
  void free(Id id);
  bool has_free_record() const;
  Id take_free_record();
  std::atomic<Id>& take_entry(uint64_t hash);

  // Stains, in stains.cpp.
  void take_stain(Id before, Stain stain, uint64_t size, std::vector<Id>& to_wipe);
  void stain_all_gaps();
  void zero_padding(Id id);
  Stain lift_stain(Id id);
  void put_stain(Id id, Stain stain);
  Stain within_gap(Id id, Stain stain) const;
  uint64_t records_per_group() const;

  // Eviction.
  int64_t age_of(Id id) const;
  bool is_held(Id id);
  Id next_victim();
  void retire(Id id);
  void evict(Id id);
  bool evict_neighbours(uint64_t size);

  // Pins.
  void end_due_pins();
  bool pins_fit(uint64_t num_bytes, uint64_t num_records, double max_share) const;

  Arena& arena_;
  Header& header_;
  StainIndex& stains_;
  Links* const links_;
  Tree gaps_, ages_;
  std::unique_lock<std::timed_mutex> turn_;
  std::bitset<kMaxSessions> known_alive_;
  std::unordered_set<Id> batch_;  // What `reserve` has placed so far, and does not yet hold.
};

}  // namespace kvpool::arena

// What takes the arena's lock: finding room for objects, and removing them.
//
// Only the records are true. Each change to one is a single store of its state, so a writer may die
// at any instruction. The ring, the trees and the list of free records are derived, and a writer
// that finds them unsound builds them anew. One that throws Damage leaves them so.
//
// But for that, no turn's work grows with the arena. What could is spread over several turns.
#pragma once

#include <bitset>
#include <chrono>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "arena/arena.h"
#include "arena/tree.h"

namespace kvpool::arena {

struct Reservation {
  enum Result {
    kReserved,  // The caller holds `id`, fills it, publishes it and releases it.
    kNeedless,  // The key is stored, or this object would be the one to evict.
    kNoRoom,
  } result;
  Id id = kNone;
};

enum class PinResult { kTaken, kAbsent, kNoRoom };
enum class WipeProgress { kUnfinished, kFinished, kLost };

// Has the lock for as long as it lives.
class Writer {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kLongestPause{2000};  // Between two tries to lock.

  // Throws std::system_error with ETIMEDOUT if another writer keeps the lock until then.
  Writer(Arena& arena, Clock::time_point deadline);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer();

  // A turn starts with this. False if it needs another.
  bool end_due_pins();
  // Reserves for the keys from `first` on, or for as many as one turn allows. Evicts as if each
  // object were stored before the next is looked at. `share` is the option `salt_share`.
  std::vector<Reservation> reserve(const std::vector<std::string>& keys,
                                   const std::vector<uint64_t>& sizes,
                                   const std::vector<int64_t>& used_ns, size_t first,
                                   std::optional<double> share);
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
  // Looks in these records for the damage that no other call would come across, and retires each
  // object that its key no longer finds.
  void audit(Id first, Id end);

 private:
  // The age of room that holds no stored object. It is taken first, once nobody holds it.
  static constexpr int64_t kOldest = INT64_MIN;
  struct TurnIsOver {};  // Ends `reserve` early, with all in order.
  struct Row;
  struct Tenant {
    double bytes = 0, records = 0;                // That it holds. In a large arena, estimates.
    std::vector<std::pair<int64_t, Id>> victims;  // With their ages, and the oldest last.
  };
  struct Census {
    std::unordered_map<uint64_t, Tenant> tenants;
    Tenant* largest = nullptr;  // Of those that were past their share, and had victims.
    bool is_fresh = true;       // Nothing has been placed or evicted since.
  };
  struct Choice {
    Id victim;
    Tenant* only = nullptr;  // If no other tenant's objects may go.
  };

  // In repair.cpp.
  void rebuild();
  void restore_header();

  Reservation reserve_one(std::string_view key, uint64_t size, int64_t used_ns);

  // Room.
  static uint64_t room_for(uint64_t size);
  uint8_t* bytes(uint64_t offset, uint64_t size) const;
  uint64_t end_of(Id id) const;
  uint64_t measure_gap(Id id) const;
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
  Stain& stain_after(Id id) const;
  Stain within_gap(Id id, Stain stain) const;
  uint64_t records_per_group() const;

  // Ages and pins, in ages.cpp.
  int64_t age_of(Id id) const;
  bool correct_dates_ahead();
  void count_move();
  void update_age(Id id);
  void move_age(Id id, int64_t age);
  void count_pin(Id id, int sign);
  void recount_pins();
  bool pins_fit(uint64_t num_bytes, uint64_t num_records, double max_share) const;
  Id next_victim(Id after = kNone);

  // Tenants' shares, in shares.cpp.
  Choice choose_by_share(Id oldest, std::string_view key, uint64_t room, int64_t used_ns);
  bool is_past_share(double num_bytes, double num_records) const;
  void take_census();
  Id oldest_of(Tenant& tenant);
  Tenant* tenant_of(Id id);
  void count_share(Id id, int sign);

  // Eviction, in eviction.cpp.
  Reservation::Result make_room(std::string_view key, uint64_t room, int64_t used_ns);
  bool is_held(Id id);
  void retire(Id id);
  void evict(Id id);
  bool evict_neighbours(uint64_t room, int64_t used_ns, Tenant* only);
  std::vector<Id> neighbours_of(Id id, uint64_t room, int64_t used_ns, const Tenant* only);
  Row oldest_row(const std::vector<Id>& neighbours, uint64_t room) const;

  Arena& arena_;
  Header& header_;
  StainIndex& stains_;
  PinSums& pins_;
  const LinkTable links_;
  Tree gaps_, ages_;
  std::unique_lock<std::timed_mutex> turn_;
  int64_t now_ns_ = 0;    // When the turn began.
  size_t num_moves_ = 0;  // In the tree of ages, of the records that had fallen behind.
  std::bitset<kMaxSessions> known_alive_;
  std::unordered_set<Id> batch_;  // What `reserve` has placed so far, and does not yet hold.
  std::optional<double> share_;
  std::optional<Census> census_;
};

}  // namespace kvpool::arena

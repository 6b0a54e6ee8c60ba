// The bytes of an arena. A change that an earlier release would misread needs a new kVersion, which
// is also in the file's name, so engines with another layout use another arena. All zeros are a
// valid empty table, so a new file needs only its header.
//
// In order, the file has a Header, a StainIndex, the PinSums, the Buckets, the Records, their Links
// and the objects; Layout has the offsets. Numbers are little-endian. There is a record for each
// 32 KiB of capacity, so smaller objects are evicted before the bytes are used up. With its links
// and buckets, that is about 1% on top of the capacity.
#pragma once

#include <algorithm>
#include <atomic>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace kvpool::arena {

constexpr uint64_t kMagic = 0x616E65726170766B;  // "kvparena"
constexpr uint64_t kVersion = 1;
constexpr size_t kMaxKeyBytes = 200;
constexpr size_t kMaxSessions = 256;
constexpr uint64_t kObjectAlignment = 64;
constexpr uint64_t kPartAlignment = 64 << 10;  // A whole number of pages on any host.

// A pinned object's `used_ns` is this plus the time at which its pin ends, so it is evicted last.
constexpr int64_t kPinned = int64_t{1} << 62;
// The `used_ns` of an object that is never evicted. It is no pin, and takes none of their share.
constexpr int64_t kForever = INT64_MAX;

// Thrown where the file says what no writer would have written. Every process maps it writable, so
// nothing that is read from it is used as an index, an address or a loop's end without a check.
struct Damage : std::runtime_error {
  Damage() : std::runtime_error("the arena's index is damaged") {}
};

inline void expect(bool is_as_written) {
  if (!is_as_written) throw Damage();
}

// A record's number.
using Id = uint32_t;
constexpr Id kNone = 0;
constexpr Id kOrigin = 1;  // Stands at offset 0 with no bytes, so that each gap follows a record.
constexpr Id kFirstObject = 2;

// A record goes through these in order, and may skip kStored.
enum class State : uint32_t { kFree, kWriting, kStored, kRetired };

// How far the last writer left what is derived up to date.
enum class Soundness : uint32_t {
  kUnsound,        // It is still at work, or has died.
  kWithoutStains,  // It was of release 0.1.0, which keeps no account of them, or of pins.
  kSound,
};

struct Header {
  std::atomic<uint64_t> magic;  // Written last.
  uint64_t version;
  uint64_t capacity;
  std::atomic<Id> end_id;  // No record from here on has ever been used.
  std::atomic<Soundness> soundness;
  // Derived from the records:
  uint64_t free_bytes;
  Id first_free, gaps_root, ages_root;
};

// The offsets between which a gap may have bytes that are not zero. See stains.cpp.
struct Stain {
  uint64_t begin, end;
  uint64_t since_wipe;  // How many wipes had begun when its oldest part was freed.

  bool is_empty() const { return begin >= end; }
  Stain joined(const Stain& other) const {
    if (is_empty() || other.is_empty()) return is_empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end),
            std::min(since_wipe, other.since_wipe)};
  }
};

constexpr uint64_t kNumStainGroups = 1 << 14;

struct StainIndex {
  uint64_t num_wipes;  // That have begun.
  uint64_t are_lost;   // Unless this is 0, any gap may be stained all over.
  // The records in equal runs. A run's bit is set if a stained gap may follow one of them.
  std::bitset<kNumStainGroups> groups;
};

// The sums of the objects that the tree of ages has as pinned.
struct PinSums {
  uint64_t num_bytes, num_records;
  uint64_t seal;  // Tells them from zeros, and from damage.

  static PinSums of(uint64_t num_bytes, uint64_t num_records) {
    return {num_bytes, num_records, ~(num_bytes + (num_records << 40))};
  }
  bool is_sealed() const { return seal == of(num_bytes, num_records).seal; }
};

// The truth about one object. Its place and key change only while it is kFree, except that
// a retired record's `key_size` becomes 0 once its bytes have been zeroed.
struct Record {
  std::atomic<State> state;
  uint32_t key_size;
  std::atomic<uint64_t> hash;
  uint64_t offset, size;
  std::atomic<int64_t> used_ns;
  std::atomic<uint64_t> holders[kMaxSessions / 64];  // A bit for each session.
  char key[kMaxKeyBytes];
};

struct TreeNode {
  int64_t rank;
  Id left, right;
};

// What is derived for one record.
struct Links {
  Id before, after;  // A ring in order of offset. `after` also chains the free records.
  TreeNode gap;      // Ranked by the free bytes that follow the object.
  TreeNode age;      // Ranked by `used_ns` as it was when a writer last looked.
};

// The records whose keys have one hash, in which a key's expiry plays no part. An entry is only a
// hint, which its record must confirm.
struct Bucket {
  std::atomic<Id> entries[16];
};

static_assert(sizeof(Header) == 56 && sizeof(Record) == 272 && sizeof(Links) == 40 &&
              sizeof(Bucket) == 64 && std::atomic<uint64_t>::is_always_lock_free);
static_assert(sizeof(Stain) <= kObjectAlignment && sizeof(StainIndex) == 2064);

constexpr uint64_t round_up(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

// Where each part lies in the file. It all follows from the capacity.
struct Layout {
  explicit Layout(uint64_t capacity)
      : num_records(std::clamp<uint64_t>(capacity / (32 << 10), 4096, 1 << 24)),
        num_buckets(num_records / 2),
        records(buckets + num_buckets * sizeof(Bucket)),
        links(records + num_records * sizeof(Record)),
        data(round_up(links + num_records * sizeof(Links), kPartAlignment)),
        end(data + round_up(capacity, kPartAlignment)) {}

  const uint64_t num_records, num_buckets;
  const uint64_t stains = 64, pins = 2176, buckets = 4096, records, links, data, end;
};

}  // namespace kvpool::arena

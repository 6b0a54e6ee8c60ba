// One process's view of an arena: all that it can do with no lock. writer.h has the rest.
//
// A process *holds* an object while it reads or writes the object's bytes, and room that is held
// is never used again. A reader sets its bit and then looks at the state; a writer retires the
// record and then looks at the bits. So at least one of them sees the other.
//
// The holds of a process that dies are dropped by the next writer that needs their room, and what
// it had not published is never seen. One that freezes keeps its room until it thaws or dies.
#pragma once

#include <sys/types.h>

#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "arena/layout.h"

namespace kvpool::arena {

// A key that ends in "-until-" and 13 digits has that expiry, in milliseconds. Others have -1.
struct KeyParts {
  explicit KeyParts(std::string_view key);
  std::string_view stem;
  int64_t expires_ms = -1;
};

struct Extent {
  uint64_t offset, size;
};

// Threads may share it. A failed system call throws std::system_error.
class Arena {
 public:
  // Writes the header of a file that has Layout(capacity).end zeros.
  static void format(int file, uint64_t capacity);
  // 0 unless the file is a whole arena of this version.
  static uint64_t capacity_of(int file);

  // Maps a duplicate of `file`, and takes a session.
  explicit Arena(int file);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Fills this process's page tables, so that no later copy takes a page fault.
  void populate() const;
  // In the child of a fork, whose copy of the file would keep its parent's locks alive.
  void close_after_fork();

  uint8_t* data() const { return base_ + layout_.data; }
  // Zeroes the bytes of a retired record that nobody reads, and then its `key_size`, to say so.
  void wipe(Id id) const;
  uint64_t capacity() const { return capacity_; }
  // The room that is taken. It is read with no lock, so it may be a moment old.
  uint64_t used_bytes() const {
    if (end_id() <= kFirstObject) return 0;  // Only the first writer derives `free_bytes`.
    return capacity_ - std::min(capacity_, __atomic_load_n(&header().free_bytes, __ATOMIC_RELAXED));
  }
  Id num_records() const { return layout_.num_records; }
  Id end_id() const { return std::min<Id>(header().end_id, num_records()); }
  Record& record(Id id) const {
    expect(id < num_records());
    return part<Record>(layout_.records)[id];
  }
  // Where the record's bytes are, unless it is damaged and names no place in the arena.
  std::optional<Extent> extent_of(Id id) const;
  // Whether the record's key leads to it, as that of a stored object does unless it is damaged.
  bool can_be_found(Id id) const;

  // The stored object with this key, or kNone. Unless it is held, it may go at any moment.
  Id find(std::string_view key) const;
  // The latest expiry with which this stem is stored, or -1.
  int64_t latest_expiry(std::string_view stem) const;
  // Unless the record is held, its key may change at any moment.
  std::string_view key_of(Id id) const;
  // As `find`, and holds the object until `release`.
  Id hold(std::string_view key);
  // Holds whatever the record has, and says whether that is a stored object.
  bool hold(Id id);
  void release(Id id);
  // Whether the object is stored. Never lowers its `used_ns`.
  bool touch(std::string_view key, int64_t used_ns);
  // Makes an object from Writer::reserve visible. It stays held.
  void publish(Id id);
  // Of the objects whose pins end after this time.
  uint64_t pinned_bytes(int64_t now_ns) const;

  std::atomic<uint64_t> num_repairs = 0;    // How often this process has found damage.
  std::atomic<uint64_t> evicted_bytes = 0;  // Of the stored objects that it has evicted.

 private:
  friend class Writer;

  // The kernel drops a lock on a byte of the file when its process dies, in any container. Each
  // session has the byte of its number, and writers take turns on the next.
  static constexpr off_t kWritersByte = kMaxSessions;
  bool try_lock(off_t byte) const;
  void unlock(off_t byte) const;
  // If no process has the session, takes it and drops the holds that it has left.
  bool try_take_session(size_t session) const;
  // Whether the session holds the record. Clears its bit if it has died, or never set that bit.
  bool confirm_hold(Id id, size_t session);

  template <class T>
  T* part(uint64_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }
  Header& header() const { return *part<Header>(0); }
  static uint64_t hash_of(std::string_view key);
  Bucket& bucket(uint64_t hash) const {
    return part<Bucket>(layout_.buckets)[hash % layout_.num_buckets];
  }
  bool is_stored_as(Id id, std::string_view key, uint64_t hash) const;
  void close();

  const uint64_t capacity_;
  const Layout layout_;
  int file_ = -1;
  uint8_t* base_ = nullptr;
  size_t session_ = 0;
  std::timed_mutex writing_;  // A lock on the file does not keep this process's threads apart.
  std::mutex holding_;
  std::unordered_map<Id, size_t> num_holds_;  // Guarded by `holding_`.
};

}  // namespace kvpool::arena

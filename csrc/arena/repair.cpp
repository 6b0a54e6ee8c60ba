// Finding damage, and deriving the index anew from the records after it or after a writer's death.
//
// A stray write costs a few objects at worst. One with a damaged record or bucket is a miss, until
// `audit` finds it and frees its room. Damage to the objects' bytes is left to their checksums, and
// damage to a stain can keep freed room from being zeroed until it is used again.
#include "arena/writer.h"

namespace kvpool::arena {

void Writer::rebuild() {
  header_.first_free = header_.gaps_root = header_.ages_root = kNone;
  header_.free_bytes = arena_.capacity();
  links_[kOrigin].before = links_[kOrigin].after = kOrigin;
  gaps_.insert(kOrigin, arena_.capacity());

  // A record that was ever used has a hash, so `end_id` can be derived too.
  Id end_id = arena_.num_records();
  while (end_id > kFirstObject && arena_.record(end_id - 1).state == State::kFree &&
         arena_.record(end_id - 1).hash == 0) {
    --end_id;
  }
  header_.end_id = end_id;

  std::vector<std::pair<uint64_t, Id>> by_offset;
  for (Id id = kFirstObject; id < end_id; ++id) by_offset.emplace_back(arena_.record(id).offset, id);
  std::sort(by_offset.begin(), by_offset.end());
  // A record that covers two others is the damaged one.
  std::vector<std::pair<uint64_t, Id>> in_use;
  for (const auto& each : by_offset) {
    if (arena_.record(each.second).state != State::kFree) in_use.push_back(each);
  }
  for (size_t at = 0; at + 2 < in_use.size(); ++at) {
    const auto extent = arena_.extent_of(in_use[at].second);
    if (extent && in_use[at + 2].first < extent->offset + extent->size) {
      arena_.record(in_use[at].second).state = State::kFree;
    }
  }
  for (const auto& [offset, id] : by_offset) {
    Record& record = arena_.record(id);
    const Id last = links_[kOrigin].before;
    if (record.state != State::kFree && arena_.extent_of(id) && offset >= end_of(last)) {
      link(id, last);
    } else {
      record.state = State::kFree;
      links_[id].after = std::exchange(header_.first_free, id);
    }
  }
}

// No process could join an arena that is in use and has lost these, or make it anew.
void Writer::restore_header() {
  header_.version = kVersion;
  header_.capacity = arena_.capacity();
  header_.magic = kMagic;
  expect(header_.end_id >= kFirstObject && header_.end_id <= arena_.num_records() &&
         header_.free_bytes <= arena_.capacity());
}

void Writer::audit(Id first, Id end) {
  gap_after(kOrigin);
  gaps_.find(kOrigin);
  for (Id id = std::max(first, kFirstObject); id < std::min(end, arena_.num_records()); ++id) {
    const Record& record = arena_.record(id);
    // Only this process can tell that it never set its bit.
    if (record.holders[arena_.session_ / 64]) arena_.confirm_hold(id, arena_.session_);
    const State state = record.state;
    if (state == State::kFree) {
      expect(id >= header_.end_id || header_.first_free != kNone);
      continue;
    }
    gap_after(id);
    gaps_.find(id);
    ages_.find(id);
    // A twin's writer may retire it meanwhile, and then this does no harm.
    const bool is_lost = state == State::kStored && !arena_.can_be_found(id);
    if (is_lost || state > State::kRetired) {
      retire(id);
    } else if (state == State::kStored && ages_.rank(id) != age_of(id)) {
      update_age(id);
    }
  }
}

}  // namespace kvpool::arena

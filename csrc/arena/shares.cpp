// Chooses an arena's victims by the rule in vllm_kvpool/backends/shares.py.
//
// A turn that needs room takes its own census, so the arena holds nothing for this.
#include <cmath>
#include <random>

#include "arena/writer.h"

namespace kvpool::arena {
namespace {

constexpr int64_t kUnwantedNs = 24 * 3600 * int64_t{1'000'000'000};
constexpr Id kRecordsPerCensus = 4096;

// Not a mark or a probe, which no share limits.
bool is_pool_key(std::string_view key) { return key.size() > 4 && key[4] == ':'; }

// Stands for the salt's tag in "kvp2:NAMESPACE:TAG-", and is 0 for a key with none.
uint64_t tag_of(std::string_view key) {
  constexpr size_t kStart = 14, kEnd = kStart + 16;
  const bool has_tag = is_pool_key(key) && key.size() > kEnd && key[kEnd] == '-';
  return has_tag ? std::hash<std::string_view>()(key.substr(kStart, kEnd - kStart)) : 0;
}

}  // namespace

// `oldest` is what would go without shares. The choice is kNone if the object is not to be stored.
Writer::Choice Writer::choose_by_share(Id oldest, std::string_view key, uint64_t room,
                                       int64_t used_ns) {
  if (age_of(oldest) < now_ns_ - kUnwantedNs) return {oldest};
  if (!census_) take_census();
  while (true) {
    Tenant& own = census_->tenants[tag_of(key)];
    const bool is_own = is_pool_key(key) && is_past_share(own.bytes + room, own.records + 1);
    Tenant* const payer = is_own ? &own : census_->largest;
    if (!payer) return {oldest};
    const Id id = is_own || is_past_share(payer->bytes, payer->records) ? oldest_of(*payer) : kNone;
    if (id != kNone) return {is_own && age_of(id) > used_ns ? kNone : id, is_own ? &own : nullptr};
    if (census_->is_fresh) return {is_own ? kNone : oldest};
    take_census();
  }
}

// Small objects use up the records before the bytes.
bool Writer::is_past_share(double num_bytes, double num_records) const {
  return num_bytes > *share_ * arena_.capacity() ||
         num_records > *share_ * (arena_.num_records() - kFirstObject);
}

void Writer::take_census() {
  const Id end = arena_.end_id();
  const Id stride = (end - 1) / kRecordsPerCensus + 1;
  std::minstd_rand random(Clock::now().time_since_epoch().count());
  Census& census = census_.emplace();
  for (Id first = 0; first < end; first += stride) {
    const Id id = first + random() % stride;  // Tenants that take turns get records in a pattern.
    if (id < kFirstObject || id >= end) continue;
    const State state = arena_.record(id).state;
    if (state != State::kStored && state != State::kWriting) continue;
    Tenant& tenant = census.tenants[tag_of(arena_.key_of(id))];
    tenant.bytes += room_for(arena_.record(id).size);
    ++tenant.records;
    const int64_t age = age_of(id);
    if (age != kOldest && age < kPinned && !is_held(id)) tenant.victims.emplace_back(age, id);
  }
  for (auto& [tag, tenant] : census.tenants) {
    // Three standard errors high. What a low estimate lets a flood take, it never gives back.
    const double scale = stride * (1 + 3 * std::sqrt((1 - 1.0 / stride) / tenant.records));
    tenant.bytes *= scale;
    tenant.records *= scale;
    // An eighth, but of few objects up to half, so that they do not cost a census each.
    auto& victims = tenant.victims;
    if (victims.empty()) continue;
    const size_t count = std::max(victims.size() / 8, std::min<size_t>(64, victims.size() / 2 + 1));
    std::nth_element(victims.begin(), victims.begin() + count - 1, victims.end());
    victims.resize(count);
    std::sort(victims.rbegin(), victims.rend());
    const bool is_larger = !census.largest || tenant.bytes > census.largest->bytes;
    if (is_larger && is_past_share(tenant.bytes, tenant.records)) census.largest = &tenant;
  }
}

// Of those that the census listed, and that nobody has used since.
Id Writer::oldest_of(Tenant& tenant) {
  for (; !tenant.victims.empty(); tenant.victims.pop_back()) {
    const auto [age, id] = tenant.victims.back();
    if (age_of(id) == age && tenant_of(id) == &tenant && !is_held(id)) return id;
  }
  return kNone;
}

// There must be a census.
Writer::Tenant* Writer::tenant_of(Id id) { return &census_->tenants[tag_of(arena_.key_of(id))]; }

// Adds the record to the census or takes it from there, if this turn has one.
void Writer::count_share(Id id, int sign) {
  if (!census_) return;
  Tenant& tenant = *tenant_of(id);
  tenant.bytes += sign * static_cast<double>(room_for(arena_.record(id).size));
  tenant.records += sign;
  census_->is_fresh = false;
}

}  // namespace kvpool::arena

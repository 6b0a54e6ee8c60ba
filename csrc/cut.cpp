#include "cut.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>
#include <string>

namespace kvpool {
namespace {

using std::to_string;

[[noreturn]] void refuse(const std::string& why) { throw std::invalid_argument(why); }

size_t add(size_t a, size_t b) {
  if (__builtin_add_overflow(a, b, &a)) refuse("a size or address does not fit in 64 bits");
  return a;
}

size_t multiply(size_t a, size_t b) {
  if (__builtin_mul_overflow(a, b, &a)) refuse("a size or address does not fit in 64 bits");
  return a;
}

// Adds `piece` to `pieces`, as part of the last one if that makes a single run.
void append(std::vector<Piece>& pieces, const Piece& piece) {
  if (piece.run == 0) return;
  if (!pieces.empty()) {
    Piece& last = pieces.back();
    if (last.depth == 0 && piece.depth == 0 && last.block_stride == piece.block_stride &&
        last.address + last.run == piece.address) {
      last.run += piece.run;
      return;
    }
  }
  pieces.push_back(piece);
}

// Calls `visit(address)` at each position along the axes from `inner` outwards, in order.
template <class Visit>
void walk(const Piece& piece, size_t block, size_t inner, Visit visit) {
  std::array<size_t, kMaxAxes> index{};
  uintptr_t address = piece.address + block * piece.block_stride;
  for (;;) {
    visit(address);
    size_t axis = inner;
    for (; axis < piece.depth && ++index[axis] == piece.axes[axis].count; ++axis) {
      address -= (index[axis] - 1) * piece.axes[axis].stride;
      index[axis] = 0;
    }
    if (axis >= piece.depth) return;
    address += piece.axes[axis].stride;
  }
}

void clear(const std::vector<Piece>& pieces, size_t block) {
  for (const Piece& piece : pieces) {
    walk(piece, block, 0,
         [&](uintptr_t address) { std::memset(reinterpret_cast<void*>(address), 0, piece.run); });
  }
}

}  // namespace

size_t Piece::bytes() const {
  size_t total = run;
  for (size_t axis = 0; axis < depth; ++axis) total *= axes[axis].count;
  return total;
}

Region::Region(uintptr_t address, size_t size, size_t block_stride, std::vector<Axis> axes,
               int token_axis, size_t first_token)
    : address_(address),
      block_stride_(block_stride),
      axes_(std::move(axes)),
      token_axis_(token_axis),
      first_token_(first_token) {
  if (axes_.empty() || axes_.size() > kMaxAxes) {
    refuse("a region has 1 to " + to_string(kMaxAxes) + " axes, not " + to_string(axes_.size()));
  }
  if (axes_.back().stride != 1) {
    refuse("the last axis must have stride 1, not " + to_string(axes_.back().stride));
  }
  if (token_axis < -1 || token_axis >= static_cast<int>(axes_.size())) {
    refuse("token_axis " + to_string(token_axis) + " is neither -1 nor one of the axes");
  }
  // Once these sums and products are known to fit, nothing that is derived from them overflows.
  size_t extent = 1, bytes = 1;
  for (const Axis& axis : axes_) {
    if (axis.count == 0) refuse("an axis must count at least 1");
    extent = add(extent, multiply(axis.count - 1, axis.stride));
    bytes = multiply(bytes, axis.count);
  }
  add(address, size);
  if (token_axis >= 0) add(first_token, axes_[token_axis].count);
  if (extent > size) {
    refuse("a block spans " + to_string(extent) + " bytes of a region of " + to_string(size));
  }
  slack_ = size - extent;
}

bool Region::holds(size_t num_blocks) const {
  return num_blocks == 0 || block_stride_ == 0 || num_blocks - 1 <= slack_ / block_stride_;
}

size_t Region::end_token() const {
  return token_axis_ < 0 ? 0 : first_token_ + axes_[token_axis_].count;
}

size_t Region::kept(size_t tokens) const {
  return std::clamp(tokens, first_token_, end_token()) - first_token_;
}

Piece Region::before(size_t tokens) const { return slice(0, token_axis_ < 0 ? 1 : kept(tokens)); }

Piece Region::after(size_t tokens) const {
  if (token_axis_ < 0) return {};
  return slice(kept(tokens), axes_[token_axis_].count - kept(tokens));
}

// `count` tokens from the region's `first`, in the fewest axes and the longest run.
Piece Region::slice(size_t first, size_t count) const {
  if (count == 0) return {};
  Piece piece{address_, block_stride_, 1, 0, {}};
  for (int i = static_cast<int>(axes_.size()) - 1; i >= 0; --i) {
    Axis axis = axes_[i];
    if (i == token_axis_) {
      piece.address += first * axis.stride;
      axis.count = count;
    }
    if (axis.count == 1) continue;
    Axis* inner = piece.depth ? &piece.axes[piece.depth - 1] : nullptr;
    if (!inner && axis.stride == piece.run) {
      piece.run *= axis.count;
    } else if (inner && axis.stride % inner->count == 0 &&
               axis.stride / inner->count == inner->stride) {
      inner->count *= axis.count;
    } else {
      piece.axes[piece.depth++] = axis;
    }
  }
  return piece;
}

Cut::Cut(std::vector<std::vector<Region>> objects, size_t num_blocks)
    : objects_(std::move(objects)), num_blocks_(num_blocks) {
  for (const auto& regions : objects_) {
    for (const Region& region : regions) {
      if (!region.holds(num_blocks)) {
        refuse("a region is too small for " + to_string(num_blocks) + " blocks");
      }
      block_tokens_ = std::max(block_tokens_, region.end_token());
    }
  }
  whole_ = plan(block_tokens_);
}

Cut::Plan Cut::plan(size_t tokens) const {
  Plan result(objects_.size());
  for (size_t i = 0; i < objects_.size(); ++i) {
    for (const Region& region : objects_[i]) {
      const Piece piece = region.before(tokens);
      result[i].size = add(result[i].size, piece.bytes());
      append(result[i].pieces, piece);
      append(result[i].rest, region.after(tokens));
    }
  }
  return result;
}

void Cut::check_block(size_t block) const {
  if (block >= num_blocks_) {
    refuse("block " + to_string(block) + " is not among the " + to_string(num_blocks_) + " blocks");
  }
}

std::vector<size_t> Cut::sizes(size_t tokens) const {
  std::vector<size_t> result;
  const Plan tail = tokens < block_tokens_ ? plan(tokens) : Plan();
  for (const Object& object : tokens < block_tokens_ ? tail : whole_) result.push_back(object.size);
  return result;
}

std::vector<Cut::Runs> Cut::runs(size_t block, size_t tokens) const {
  check_block(block);
  std::vector<Runs> result;
  const Plan tail = tokens < block_tokens_ ? plan(tokens) : Plan();
  for (const Object& object : tokens < block_tokens_ ? tail : whole_) {
    Runs& found = result.emplace_back();
    for (const Piece& piece : object.pieces) {
      walk(piece, block, 0, [&](uintptr_t address) {
        if (!found.empty() && found.back().first + found.back().second == address) {
          found.back().second += piece.run;
        } else {
          found.emplace_back(address, piece.run);
        }
      });
    }
  }
  return result;
}

void Cut::copy(const Kernel& kernel, Direction direction, const std::vector<size_t>& blocks,
               const std::vector<size_t>& tokens, std::vector<Buffer>& buffers) const {
  const size_t width = objects_.size();
  if (tokens.size() != blocks.size() || buffers.size() != blocks.size() * width) {
    refuse(to_string(blocks.size()) + " blocks of " + to_string(width) + " objects came with " +
           to_string(tokens.size()) + " token counts and " + to_string(buffers.size()) +
           " buffers");
  }
  std::map<size_t, Plan> tails;
  std::vector<const Plan*> plans;
  for (size_t i = 0; i < blocks.size(); ++i) {
    check_block(blocks[i]);
    const bool whole = tokens[i] >= block_tokens_;
    if (!whole && !tails.count(tokens[i])) tails[tokens[i]] = plan(tokens[i]);
    plans.push_back(whole ? &whole_ : &tails[tokens[i]]);
    for (size_t j = 0; j < width; ++j) {
      const Buffer& buffer = buffers[i * width + j];
      if (!buffer.skip && buffer.size != (*plans[i])[j].size) {
        refuse("buffer " + to_string(i * width + j) + " has " + to_string(buffer.size) +
               " bytes, and its object has " + to_string((*plans[i])[j].size));
      }
    }
  }
  for (size_t i = 0; i < blocks.size(); ++i) {
    for (size_t j = 0; j < width; ++j) {
      Buffer& buffer = buffers[i * width + j];
      if (buffer.skip) continue;
      uint32_t crc = ~buffer.checksum;
      uint8_t* packed = buffer.data;
      for (const Piece& piece : (*plans[i])[j].pieces) {
        const Axis rows = piece.depth ? piece.axes[0] : Axis{1, 0};
        walk(piece, blocks[i], 1, [&](uintptr_t address) {
          auto* kv = reinterpret_cast<uint8_t*>(address);
          crc = kernel.copy(crc, direction == Direction::kGather
                                     ? Rows{packed, kv, piece.run, rows.count, piece.run, rows.stride}
                                     : Rows{kv, packed, piece.run, rows.count, rows.stride, piece.run});
          packed += piece.run * rows.count;
        });
      }
      buffer.checksum = ~crc;
      if (direction == Direction::kScatter) clear((*plans[i])[j].rest, blocks[i]);
    }
  }
}

void Cut::zero(const std::vector<size_t>& blocks) const {
  for (size_t block : blocks) check_block(block);
  for (size_t block : blocks) {
    for (const Object& object : whole_) clear(object.pieces, block);
  }
}

}  // namespace kvpool

// How kernels walk over a tensor: in blocks of up to 256 values, which never cross a row, and in units of 8 blocks.
//
// One team takes one unit, a block at a time. Units do not depend on the number of threads, so results do not either.
#pragma once

#include "base/lanes.h"

namespace leanstep {

inline constexpr int kBlockSize = 256;
inline constexpr int kUnitBlocks = 8;

LEANSTEP_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How one tensor is cut into blocks.
struct Tiling {
  int64_t row_length;
  int64_t row_blocks;
  int64_t blocks;
  uint32_t spare_nibbles;  // at the end of each row of 4-bit codes
  bool aligned;            // every row of every buffer starts where a vector load may

  LEANSTEP_INLINE int64_t units() const { return divide_up(blocks, kUnitBlocks); }
};

struct Block {
  int64_t index;
  int64_t start;
  int count;
  bool aligned;                        // can be read with vector loads, which needs a count that is a multiple of 8
  int64_t lookahead = 2 * kBlockSize;  // how far on the values are that will soon be needed
  int64_t nibble_start = 0;            // `start` for 4-bit codes, whose rows may be padded; always even

  LEANSTEP_INLINE bool is_whole() const { return aligned && count == kBlockSize; }
  // The same block, in a form that lets the compiler drop the code for other kinds.
  LEANSTEP_INLINE Block known_whole() const { return {index, start, kBlockSize, true, lookahead, nibble_start}; }
  LEANSTEP_INLINE Block with_alignment(bool known) const {
    return {index, start, count, known, lookahead, nibble_start};
  }
};

// Walks over the blocks of a unit, or of several in a row.
class Blocks {
 public:
  LEANSTEP_INLINE Blocks(const Tiling& tiling, int64_t unit, int units = 1)
      : index_(unit * kUnitBlocks),
        row_length_(capped(tiling.row_length)),
        remaining_(static_cast<int>(min(tiling.blocks - index_, int64_t{units} * kUnitBlocks))),
        spare_nibbles_(tiling.spare_nibbles),
        odd_counts_(tiling.aligned ? 7 : -1) {
    const int64_t row = index_ / tiling.row_blocks;
    const int64_t column = (index_ - row * tiling.row_blocks) * kBlockSize;
    start_ = row * tiling.row_length + column;
    nibble_start_ = start_ + row * spare_nibbles_;
    left_in_row_ = capped(tiling.row_length - column);
  }

  LEANSTEP_INLINE bool done() const { return remaining_ == 0; }

  LEANSTEP_INLINE Block next() {
    const int count = min(left_in_row_, kBlockSize);
    Block block{index_++, start_, count, (count & odd_counts_) == 0};
    block.nibble_start = nibble_start_;
    start_ += count;
    nibble_start_ += count;
    left_in_row_ -= count;
    if (left_in_row_ == 0) {
      left_in_row_ = row_length_;
      nibble_start_ += spare_nibbles_;
    }
    --remaining_;
    return block;
  }

 private:
  // No walk is this long, so 32 bits do for the distance to a row's end.
  static LEANSTEP_INLINE int capped(int64_t length) { return static_cast<int>(min(length, int64_t{1} << 30)); }

  int64_t index_;
  int64_t start_ = 0;
  int64_t nibble_start_ = 0;
  int row_length_;
  int left_in_row_ = 0;
  int remaining_;
  uint32_t spare_nibbles_;
  int odd_counts_;  // the bits of a count that rule out vector loads
};

// Calls visit(team, block). On a GPU that makes three copies of its code: for whole, short and unaligned blocks.
template <class Team, class Visit>
LEANSTEP_INLINE void with_block_specialized(const Team& team, const Block& block, Visit visit) {
  if constexpr (Team::kSpecializesBlocks) {
    if (__builtin_expect(block.is_whole(), 1)) return visit(team, block.known_whole());
    if (block.aligned) {
      mark<Detour::kShortBlock>();
      return visit(team.for_short_block(), block.with_alignment(true));
    }
    mark<Detour::kRare>();
    visit(team, block.with_alignment(false));
  } else {
    visit(team, block);
  }
}

// Cuts a long sum into spans, which teams add up side by side. There are few enough for one team to add their results.
struct Spans {
  static constexpr int64_t kMost = 256;

  int64_t length;  // of each but the last
  int64_t count;

  LEANSTEP_INLINE Spans(int64_t terms, int64_t least_length)
      : length(divide_up(terms, kMost * least_length) * least_length),
        count(terms > 0 ? divide_up(terms, length) : 0) {}
};

}  // namespace leanstep

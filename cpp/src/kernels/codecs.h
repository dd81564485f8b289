// A codec holds one moment of one block: it loads the stored form, decodes it a slot at a time, collects the new
// values, and then fits a grid to them and stores it.
#pragma once

#include "kernels/work.h"
#include "maps/dither.h"
#include "maps/ratio.h"
#include "maps/root.h"
#include "maps/signed.h"
#include "rules/rule.h"

namespace leanstep {

template <class Team>
class NoCodec {
 public:
  using Floats = typename Team::Floats;
  LEANSTEP_INLINE NoCodec(Team& /*team*/, const MomentBuffers& /*buffers*/, const Block& /*block*/) {}
  LEANSTEP_INLINE Moment<Floats> decode(int /*slot*/) const { return {}; }
  LEANSTEP_INLINE void collect(int /*slot*/, const Moment<Floats>& /*moment*/) {}
  template <class Noise>
  LEANSTEP_INLINE void store(Team& /*team*/, const Block& /*block*/, Noise /*noise*/, int /*emphasis*/) {}
};

template <class Team>
class Float32Codec {
 public:
  using Floats = typename Team::Floats;
  LEANSTEP_INLINE Float32Codec(Team& team, const MomentBuffers& buffers, const Block& block)
      : in_(team, static_cast<const float*>(buffers.values), block),
        out_(team, static_cast<float*>(buffers.values), block) {}
  LEANSTEP_INLINE Moment<Floats> decode(int slot) const { return {in_[slot]}; }
  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) { out_.set(slot, moment.value); }
  template <class Noise>
  LEANSTEP_INLINE void store(Team& team, const Block& block, Noise /*noise*/, int /*emphasis*/) {
    out_.flush(team, block);
  }

 private:
  typename Team::template Reader<float> in_;
  typename Team::template Writer<float> out_;
};

// The part that the quantized codecs share.
template <class Team, class Code, class Grid>
class Codes {
 protected:
  static_assert(sizeof(Grid) == Grid::kHeaderWords * sizeof(int32_t));

  LEANSTEP_INLINE Codes(Team& team, const MomentBuffers& buffers, const Block& block)
      : buffers_(buffers),
        in_(team, static_cast<const Code*>(buffers.values), block),
        grid_(*header(block)),
        pending_(team) {}

  // Every lane has read the old header by now: fitting `grid` took a reduction over values decoded with it.
  template <bool kBent = false, class Noise>
  LEANSTEP_INLINE void encode(Team& team, const Block& block, const Grid& grid, Noise noise) {
    typename Team::template Writer<Code> out(team, static_cast<Code*>(buffers_.values), block);
    LEANSTEP_UNROLL
    for (int slot = 0; slot < team.slots(block); ++slot) {
      const typename Team::Floats offset = noise(team, slot) - StateNoise::kMean;
      if constexpr (kBent) {
        out.set(slot, round_to_int(grid.locate_bent(pending_[slot], offset)));
      } else {
        out.set(slot, round_to_int(grid.locate(pending_[slot], offset)));
      }
    }
    out.flush(team, block);
    if (team.rank() == 0) *header(block) = grid;
  }

  LEANSTEP_INLINE Grid* header(const Block& block) const {
    return reinterpret_cast<Grid*>(buffers_.header) + block.index;
  }

  MomentBuffers buffers_;
  typename Team::template Reader<Code> in_;
  Grid grid_;
  typename Team::Array pending_;
};

// Stores a moment's `root`.
template <class Team, class Code>
class SquareCodec : Codes<Team, Code, RootGrid<Code>> {
 public:
  using Floats = typename Team::Floats;
  using Ints = typename Team::Ints;
  using Grid = RootGrid<Code>;

  LEANSTEP_INLINE SquareCodec(Team& team, const MomentBuffers& buffers, const Block& block)
      : Codes<Team, Code, Grid>(team, buffers, block) {}

  LEANSTEP_INLINE Moment<Floats> decode(int slot) const {
    const Floats root = this->grid_.decode(this->in_[slot]);
    return {root * root, root};
  }

  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) {
    this->pending_.set(slot, moment.root);
    high_ = greater(high_, as_bits(moment.root));
    below_low_ = lesser_unsigned(below_low_, as_bits(moment.root) - 1);  // zero wraps around, and so is left out
  }

  template <class Noise>
  LEANSTEP_INLINE void store(Team& team, const Block& block, Noise noise, int /*emphasis*/) {
    const int32_t low = team.min(below_low_) + 1;
    const auto range = static_cast<uint32_t>(greater(team.max(high_) - low, 0));
    if constexpr (Grid::kCanBend) {
      if (range > Grid::kOrdinaryRange) {
        mark<Detour::kStretchedBlock>();
        const Grid grid = Grid::around(low, range, lesser(mean_above(team, block, low), range));
        this->template encode<true>(team, block, grid, noise);
        return;
      }
    }
    this->encode(team, block, Grid::uniform(low, range), noise);
  }

 private:
  // Of the non-zero values' bits. One sum holds their count above bit 22 and their total below it.
  LEANSTEP_INLINE uint32_t mean_above(Team& team, const Block& block, int32_t low) const {
    Ints packed = 0;
    LEANSTEP_UNROLL
    for (int slot = 0; slot < team.slots(block); ++slot) {
      const Ints above = as_bits(this->pending_[slot]) - low;
      packed = packed + select(above < 0, Ints(0), (above >> 17) + (1 << 22));
    }
    const int32_t sum = team.sum(packed);
    return static_cast<uint32_t>(round_to_int(divide(to_float(sum & 0x3fffff) * 0x1p16F, to_float(sum >> 22)))) * 2;
  }

  Ints high_ = 0;
  Ints below_low_ = 0x7effffff;
};

// Stores a moment's `value`, which the caller has divided by the second moment's root.
template <class Team>
class RatioCodec : Codes<Team, std::int8_t, RatioGrid> {
 public:
  using Floats = typename Team::Floats;

  LEANSTEP_INLINE RatioCodec(Team& team, const MomentBuffers& buffers, const Block& block)
      : Codes<Team, std::int8_t, RatioGrid>(team, buffers, block) {}

  LEANSTEP_INLINE Moment<Floats> decode(int slot) const { return {this->grid_.decode(this->in_[slot])}; }

  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) {
    this->pending_.set(slot, moment.value);
    largest_ = greater(magnitude(moment.value), largest_);
  }

  template <class Noise>
  LEANSTEP_INLINE void store(Team& team, const Block& block, Noise noise, int /*emphasis*/) {
    this->encode(team, block, RatioGrid::up_to(as_float(team.max(as_bits(largest_)))), noise);
  }

 private:
  Floats largest_ = 0.0F;
};

template <class Team, class Code>
class SignedCodec : Codes<Team, Code, SignedGrid<Code>> {
 public:
  using Floats = typename Team::Floats;
  using Ints = typename Team::Ints;
  using Grid = SignedGrid<Code>;

  LEANSTEP_INLINE SignedCodec(Team& team, const MomentBuffers& buffers, const Block& block)
      : Codes<Team, Code, Grid>(team, buffers, block) {}

  LEANSTEP_INLINE Moment<Floats> decode(int slot) const { return {this->grid_.decode(this->in_[slot])}; }

  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) {
    const Floats size = lesser(magnitude(moment.value), Grid::kLargestValue);
    this->pending_.set(slot, with_sign(size, moment.value));
    largest_ = greater(largest_, as_bits(size));
    packed_ = packed_ + (as_bits(size) >> 20) + lesser(as_bits(size) & -(1 << 20), 1 << 20);
  }

  template <class Noise>
  LEANSTEP_INLINE void store(Team& team, const Block& block, Noise noise, int emphasis) {
    const int32_t sum = team.sum(packed_);
    const int32_t typical = round_to_int(divide(to_float(sum & 0xfffff), to_float(greater(sum >> 20, 1)))) << 20;
    this->encode(team, block, Grid::around(typical, team.max(largest_), emphasis), noise);
  }

 private:
  Ints largest_ = 0;
  Ints packed_ = 0;  // the count of non-zero values above bit 20, and the total of their top bits below it
};

// In the order of Format.
template <class Team, Format kFormat>
using Codec = Nth<static_cast<int>(kFormat), NoCodec<Team>, Float32Codec<Team>, SquareCodec<Team, std::uint8_t>,
                  SquareCodec<Team, std::uint16_t>, RatioCodec<Team>, SignedCodec<Team, std::int8_t>,
                  SignedCodec<Team, std::int16_t>>;

template <Format kFormat>
inline constexpr bool kIsSquare = kFormat == Format::kSquare8 || kFormat == Format::kSquare16;

}  // namespace leanstep

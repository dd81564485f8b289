// A codec holds one moment of one block. It loads the codes and then the header, decodes it a slot at a time, and
// collects the new values. `fit` then chooses a grid for them, and returns the encoder that stores them.
#pragma once

#include "kernels/work.h"
#include "maps/dither.h"
#include "maps/ratio.h"
#include "maps/root.h"
#include "maps/signed.h"
#include "rules/rule.h"

namespace leanstep {

// What a rule can tell a codec about the values that matter.
struct Hints {
  int emphasis;  // see SignedGrid::around
  float eps;     // what the rule adds to a root
};

// Methods with a kMayBend argument are cheaper when it is false, which is valid if bends() is.
struct NoGrid {
  static LEANSTEP_INLINE void load_header() {}
  static LEANSTEP_INLINE bool bends() { return false; }
};

struct NoEncoder : NoGrid {
  static constexpr bool kEncodes = false;
  template <bool kMayBend, class Floats>
  LEANSTEP_INLINE void encode(int /*slot*/, const Floats& /*offset*/) {}
  template <class Team>
  LEANSTEP_INLINE void store(Team& /*team*/, const Block& /*block*/) {}
};

template <class Team>
class NoCodec : public NoGrid {
 public:
  using Floats = typename Team::Floats;
  LEANSTEP_INLINE NoCodec(Team& /*team*/, const MomentBuffers& /*buffers*/, const Block& /*block*/) {}
  template <bool kMayBend = true>
  LEANSTEP_INLINE Moment<Floats> decode(int /*slot*/) const {
    return {};
  }
  LEANSTEP_INLINE void collect(int /*slot*/, const Moment<Floats>& /*moment*/) {}
  LEANSTEP_INLINE NoEncoder fit(Team& /*team*/, const Block& /*block*/, const Hints& /*hints*/) { return {}; }
};

template <class Team>
class Float32Codec : public NoGrid {
 public:
  using Floats = typename Team::Floats;
  LEANSTEP_INLINE Float32Codec(Team& team, const MomentBuffers& buffers, const Block& block)
      : in_(team, static_cast<const float*>(buffers.values), block),
        out_(team, static_cast<float*>(buffers.values), block) {}
  template <bool kMayBend = true>
  LEANSTEP_INLINE Moment<Floats> decode(int slot) const {
    return {in_[slot]};
  }
  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) { out_.set(slot, moment.value); }
  LEANSTEP_INLINE NoEncoder fit(Team& team, const Block& block, const Hints& /*hints*/) {
    out_.flush(team, block);
    return {};
  }

 private:
  typename Team::template Reader<float> in_;
  typename Team::template Writer<float> out_;
};

template <class Team, class Code, class Grid>
struct Encoder {
  static constexpr bool kEncodes = true;

  Grid grid;
  float inverse_spacing;
  Grid* header;
  typename Team::Array values;
  typename Team::template Writer<Code> out;

  LEANSTEP_INLINE bool bends() const { return grid.bends(); }

  // `offset` lies in (-0.5, 0.5).
  template <bool kMayBend>
  LEANSTEP_INLINE void encode(int slot, const typename Team::Floats& offset) {
    const auto code = round_to_int(grid.template locate<kMayBend>(values[slot], inverse_spacing, offset));
    out.template set<kMayBend || !std::is_same_v<Code, std::uint8_t>>(slot, code);  // only a zero lands below code 0
  }

  // Every lane has read the old header by now: fitting the grid took a reduction over values decoded with it.
  LEANSTEP_INLINE void store(Team& team, const Block& block) {
    out.flush(team, block);
    if (team.rank() == 0) *header = grid;
  }
};

// Stores a block's moments in one pass, with the same noise for each.
template <class Team, class... Encoders>
LEANSTEP_INLINE void encode(Team& team, const Block& block, const typename Team::Array& noise, Encoders&... encoders) {
  if constexpr ((Encoders::kEncodes || ...)) {
    if ((encoders.bends() || ...)) {
      mark<Detour::kStretchedBlock>();
      LEANSTEP_UNROLL
      for (int slot = 0; slot < team.slots(block); ++slot) {
        const auto offset = noise[slot];
        (encoders.template encode<true>(slot, offset), ...);
      }
    } else {
      LEANSTEP_UNROLL
      for (int slot = 0; slot < team.slots(block); ++slot) {
        const auto offset = noise[slot];
        (encoders.template encode<false>(slot, offset), ...);
      }
    }
    (encoders.store(team, block), ...);
  }
}

// The part that the quantized codecs share.
template <class Team, class Code, class Grid>
class Codes {
 public:
  LEANSTEP_INLINE void load_header() { grid_ = *header_; }
  LEANSTEP_INLINE bool bends() const { return grid_.bends(); }

 protected:
  static_assert(sizeof(Grid) == Grid::kHeaderWords * sizeof(int32_t));

  LEANSTEP_INLINE Codes(Team& team, const MomentBuffers& buffers, const Block& block)
      : codes_(static_cast<Code*>(buffers.values)),
        header_(reinterpret_cast<Grid*>(buffers.header) + block.index),
        in_(team, codes_, block),
        pending_(team) {}

  LEANSTEP_INLINE Encoder<Team, Code, Grid> encoder(Team& team, const Block& block, const Grid& grid) const {
    return {grid, grid.inverse_spacing(), header_, pending_, {team, codes_, block}};
  }

  Code* codes_;
  Grid* header_;
  typename Team::template Reader<Code> in_;
  Grid grid_{};
  typename Team::Array pending_;
};

// Stores a moment's `root`.
template <class Team, class Code>
class SquareCodec : public Codes<Team, Code, RootGrid<Code>> {
 public:
  using Floats = typename Team::Floats;
  using Ints = typename Team::Ints;
  using Grid = RootGrid<Code>;

  LEANSTEP_INLINE SquareCodec(Team& team, const MomentBuffers& buffers, const Block& block)
      : Codes<Team, Code, Grid>(team, buffers, block) {}

  template <bool kMayBend = true>
  LEANSTEP_INLINE Moment<Floats> decode(int slot) const {
    const Floats root = this->grid_.template decode<kMayBend>(this->in_[slot]);
    return {root * root, root};
  }

  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) {
    this->pending_.set(slot, moment.root);
    high_ = greater(high_, as_bits(moment.root));
    low_ = lesser(low_, as_bits(moment.root));
  }

  LEANSTEP_INLINE Encoder<Team, Code, Grid> fit(Team& team, const Block& block, const Hints& hints) {
    // A root far below eps has no effect on the step, and would only stretch the grid. It is stored as zero.
    const int32_t floor = greater(as_bits(hints.eps) - 12 * kOctave, 40 * kOctave);
    const int32_t low = team.min(low_);
    const int32_t high = team.max(high_);
    const bool has_zeros = low < floor || block.count < kBlockSize;
    const uint32_t range = static_cast<uint32_t>(high) - static_cast<uint32_t>(low);
    if (!has_zeros && (range <= Grid::kOrdinaryRange || !Grid::kCanBend)) {
      return this->encoder(team, block, Grid::uniform(low, range));
    }
    mark<Detour::kStretchedBlock>();
    const Grid grid = high < floor ? Grid{} : fit_above(team, block, floor, high);
    return this->encoder(team, block, has_zeros && high >= floor ? grid.with_zeros() : grid);
  }

 private:
  LEANSTEP_INLINE Grid fit_above(Team& team, const Block& block, int32_t floor, int32_t high) const {
    Ints least = high - floor;
    Ints packed = 0;  // the count of values above bit 22, and the total of their top bits below it
    LEANSTEP_UNROLL
    for (int slot = 0; slot < team.slots(block); ++slot) {
      const Ints above = as_bits(this->pending_[slot]) - floor;
      least = lesser_unsigned(least, above);
      packed = packed + select(above < 0, Ints(0), (above >> 17) + (1 << 22));
    }
    const int32_t low = team.min(least);
    const auto range = static_cast<uint32_t>(high - floor - low);
    if constexpr (!Grid::kCanBend) return Grid::uniform(floor + low, range);
    const int32_t sum = team.sum(packed);
    const int32_t mean = round_to_int(divide(to_float(sum & 0x3fffff), to_float(sum >> 22)) * 0x1p17F) + (1 << 16);
    return Grid::around(floor + low, range, lesser(static_cast<uint32_t>(greater(mean - low, 0)), range));
  }

  Ints high_ = 0;
  Ints low_ = INT32_MAX;
};

// Stores a moment's `value`, which the caller has divided by the second moment's root plus eps.
template <class Team>
class RatioCodec : public Codes<Team, std::int8_t, RatioGrid> {
 public:
  using Floats = typename Team::Floats;

  LEANSTEP_INLINE RatioCodec(Team& team, const MomentBuffers& buffers, const Block& block)
      : Codes<Team, std::int8_t, RatioGrid>(team, buffers, block) {}

  template <bool kMayBend = true>
  LEANSTEP_INLINE Moment<Floats> decode(int slot) const {
    return {this->grid_.decode(this->in_[slot])};
  }

  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) {
    this->pending_.set(slot, moment.value);
    largest_ = greater_magnitude(moment.value, largest_);
  }

  // The first moment that a decoded value stands for.
  LEANSTEP_INLINE Floats scale(Floats ratio, Floats root) const { return ratio * (root + this->grid_.eps()); }

  LEANSTEP_INLINE Encoder<Team, std::int8_t, RatioGrid> fit(Team& team, const Block& block, const Hints& hints) {
    return this->encoder(team, block, RatioGrid::up_to(as_float(team.max(as_bits(largest_))), hints.eps));
  }

 private:
  Floats largest_ = 0.0F;
};

template <class Team, class Code>
class SignedCodec : public Codes<Team, Code, SignedGrid<Code>> {
 public:
  using Floats = typename Team::Floats;
  using Ints = typename Team::Ints;
  using Grid = SignedGrid<Code>;

  LEANSTEP_INLINE SignedCodec(Team& team, const MomentBuffers& buffers, const Block& block)
      : Codes<Team, Code, Grid>(team, buffers, block) {}

  template <bool kMayBend = true>
  LEANSTEP_INLINE Moment<Floats> decode(int slot) const {
    return {this->grid_.decode(this->in_[slot])};
  }

  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) {
    const Floats size = lesser(magnitude(moment.value), Grid::kLargestValue);
    this->pending_.set(slot, with_sign(size, moment.value));
    largest_ = greater(largest_, as_bits(size));
    const Ints top_bits = as_bits(size) >> 20;
    packed_ = packed_ + top_bits + (lesser(top_bits, 1) << 20);
  }

  LEANSTEP_INLINE Encoder<Team, Code, Grid> fit(Team& team, const Block& block, const Hints& hints) {
    const int32_t sum = team.sum(packed_);
    const int32_t typical = round_to_int(divide(to_float(sum & 0xfffff), to_float(greater(sum >> 20, 1)))) << 20;
    return this->encoder(team, block, Grid::around(typical, team.max(largest_), hints.emphasis));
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

// The codec of each quantized format. kernels/codec.h says what one is.
#pragma once

#include "kernels/codec.h"
#include "maps/levels.h"
#include "maps/ratio.h"
#include "maps/root.h"
#include "maps/signed.h"

namespace leanstep {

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

  static constexpr bool kHasPeak = true;  // of the roots; it may miss a NaN
  LEANSTEP_INLINE Floats peak() const { return as_float(high_); }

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
    if (!has_zeros) return this->encoder(team, block, fit_all(team, block, low, range));
    return this->encoder(team, block, high < floor ? Grid{} : fit_above(team, block, floor, high).with_zeros());
  }

 private:
  // Means are taken over the top bits of values, so that they add up in an int.
  static constexpr int kDroppedBits = 17;

  static LEANSTEP_INLINE Grid around(int32_t low, uint32_t range, int32_t truncated_mean) {
    const int32_t above = truncated_mean - low + (1 << (kDroppedBits - 1));
    return Grid::around(low, range, lesser(static_cast<uint32_t>(greater(above, 0)), range));
  }

  // For a full block without zeros.
  LEANSTEP_INLINE Grid fit_all(Team& team, const Block& block, int32_t low, uint32_t range) const {
    Ints sum = 0;
    team.for_each_slot(block,
                       [&](int slot) LEANSTEP_LAMBDA { sum = sum + (as_bits(this->pending_[slot]) >> kDroppedBits); });
    return around(low, range, team.sum(sum) * ((1 << kDroppedBits) / kBlockSize));
  }

  LEANSTEP_INLINE Grid fit_above(Team& team, const Block& block, int32_t floor, int32_t high) const {
    Ints least = high - floor;
    Ints packed = 0;  // the count of values above bit 22, and the total of their top bits below it
    LEANSTEP_UNROLL
    for (int slot = 0; slot < team.slots(block); ++slot) {
      const Ints above = as_bits(this->pending_[slot]) - floor;
      least = lesser_unsigned(least, above);
      packed = packed + select(above < 0, Ints(0), (above >> kDroppedBits) + (1 << 22));
    }
    const int32_t low = team.min(least);
    const auto range = static_cast<uint32_t>(high - floor - low);
    if constexpr (!Grid::kCanBend) return Grid::uniform(floor + low, range);
    const int32_t sum = team.sum(packed);
    const float mean = divide(to_float(sum & 0x3fffff), to_float(sum >> 22));
    return around(floor + low, range, floor + round_to_int(mean * (1 << kDroppedBits)));
  }

  Ints high_ = 0;
  Ints low_ = INT32_MAX;
};

// Stores a moment's `value`, which the caller has divided by the second moment's root plus eps.
template <class Team, class Code>
class RatioCodec : public Codes<Team, Code, RatioGrid<Code>> {
 public:
  using Floats = typename Team::Floats;
  using Grid = RatioGrid<Code>;

  LEANSTEP_INLINE RatioCodec(Team& team, const MomentBuffers& buffers, const Block& block)
      : Codes<Team, Code, Grid>(team, buffers, block) {}

  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) {
    this->pending_.set(slot, moment.value);
    largest_ = greater(as_bits(magnitude(moment.value)), largest_);
  }

  static constexpr bool kHasPeak = true;
  LEANSTEP_INLINE Floats peak() const { return as_float(largest_); }

  // The first moment that a decoded value stands for.
  LEANSTEP_INLINE Floats scale(Floats ratio, Floats root) const { return ratio * (root + this->grid_.eps()); }

  // The same, times `gain`, as two factors that take less arithmetic.
  LEANSTEP_INLINE Floats level(int slot) const { return Grid::level(this->in_[slot]); }
  LEANSTEP_INLINE Floats worth(Floats root, float gain) const {
    const float slope = this->grid_.spacing() * gain;
    return mul_add(root, slope, slope * this->grid_.eps());
  }

  LEANSTEP_INLINE Encoder<Team, Code, Grid> fit(Team& team, const Block& block, const Hints& hints) {
    auto encoder = this->encoder(team, block, Grid::up_to(as_float(team.max(largest_)) * hints.per_unit, hints.eps));
    encoder.inverse_spacing = lesser(encoder.inverse_spacing * hints.per_unit, kLargestFloat);
    return encoder;
  }

 private:
  typename Team::Ints largest_ = 0;
};

template <class Team, class Code>
class SignedCodec : public Codes<Team, Code, SignedGrid<Code>> {
 public:
  using Floats = typename Team::Floats;
  using Ints = typename Team::Ints;
  using Grid = SignedGrid<Code>;

  LEANSTEP_INLINE SignedCodec(Team& team, const MomentBuffers& buffers, const Block& block)
      : Codes<Team, Code, Grid>(team, buffers, block) {}

  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) {
    this->pending_.set(slot, moment.value);
    const Ints size = as_bits(magnitude(moment.value));
    largest_ = greater(largest_, size);
    packed_ = packed_ + (size >> 20) + lesser(size, 1 << 20);  // no float here lies between 0 and 2^20 in its bits
  }

  static constexpr bool kHasPeak = true;
  LEANSTEP_INLINE Floats peak() const { return as_float(largest_); }

  LEANSTEP_INLINE Encoder<Team, Code, Grid> fit(Team& team, const Block& block, const Hints& hints) {
    int32_t largest = team.max(largest_);
    if (__builtin_expect(largest > as_bits(Grid::kLargestValue), 0)) {
      mark<Detour::kRare>();
      largest = as_bits(Grid::kLargestValue);
      LEANSTEP_UNROLL
      for (int slot = 0; slot < team.slots(block); ++slot) {
        this->pending_.set(slot, clamp(this->pending_[slot], Grid::kLargestValue));
      }
    }
    const int32_t sum = team.sum(packed_);
    const int32_t typical = round_to_int(divide(to_float(sum & 0xfffff), to_float(greater(sum >> 20, 1)))) << 20;
    return this->encoder(team, block, Grid::around(typical, largest, hints.emphasis));
  }

 private:
  Ints largest_ = 0;
  Ints packed_ = 0;  // the count of non-zero values above bit 20, and the total of their top bits below it
};

template <class Team>
class LevelCodec : public Codes<Team, Int4, LevelGrid> {
 public:
  using Floats = typename Team::Floats;

  LEANSTEP_INLINE LevelCodec(Team& team, const MomentBuffers& buffers, const Block& block)
      : Codes<Team, Int4, LevelGrid>(team, buffers, block) {}

  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) {
    this->pending_.set(slot, moment.value);
    highest_ = greater(moment.value, highest_);
    lowest_ = lesser(moment.value, lowest_);
  }

  LEANSTEP_INLINE Encoder<Team, Int4, LevelGrid> fit(Team& team, const Block& block, const Hints& /*hints*/) {
    return this->encoder(team, block,
                         {LevelGrid::spacing_up_to(team.max(as_bits(magnitude(highest_)))),
                          LevelGrid::spacing_up_to(team.max(as_bits(magnitude(lowest_))))});
  }

 private:
  Floats highest_ = 0.0F;
  Floats lowest_ = 0.0F;
};

// In the order of Format.
template <class Team, Format kFormat>
using Codec = Nth<static_cast<int>(kFormat), NoCodec<Team>, Float32Codec<Team>, SquareCodec<Team, std::uint8_t>,
                  SquareCodec<Team, std::uint16_t>, RatioCodec<Team, std::int8_t>, SignedCodec<Team, std::int8_t>,
                  SignedCodec<Team, std::int16_t>, SquareCodec<Team, UInt4>, RatioCodec<Team, Int4>, LevelCodec<Team>>;

}  // namespace leanstep

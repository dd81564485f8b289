// A codec holds one moment of one block. It loads the codes and then the header, decodes it a slot at a time, and
// collects the new values, which changes nothing in memory. `fit` then chooses a grid for them, and returns the encoder
// that stores them.
#pragma once

#include "kernels/work.h"
#include "maps/dither.h"
#include "rules/rule.h"

namespace leanstep {

// What a rule can tell a codec about the values that matter.
struct Hints {
  int emphasis;        // see SignedGrid::around
  float eps;           // what the rule adds to a root
  float per_unit = 1;  // turns a collected ratio into the true one
};

// Methods with a kMayBend argument are cheaper when it is false, which is valid if bends() is. If kHasPeak, peak() is
// the largest magnitude that each lane has collected, or NaN if one was.
struct NoGrid {
  static constexpr bool kHasPeak = false;
  static LEANSTEP_INLINE void load_header() {}
  static LEANSTEP_INLINE bool bends() { return false; }
};

struct NoEncoder : NoGrid {
  template <bool kMayBend, class Array>
  LEANSTEP_INLINE void encode(int /*slot*/, const Array& /*noise*/) {}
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
      : values_(static_cast<float*>(buffers.values)), in_(team, values_, block), pending_(team) {}
  template <bool kMayBend = true>
  LEANSTEP_INLINE Moment<Floats> decode(int slot) const {
    return {in_[slot]};
  }
  LEANSTEP_INLINE void collect(int slot, const Moment<Floats>& moment) { pending_.set(slot, moment.value); }
  LEANSTEP_INLINE NoEncoder fit(Team& team, const Block& block, const Hints& /*hints*/) {
    typename Team::template Writer<float> out(team, values_, block);
    team.for_each_slot(block, [&](auto slot) LEANSTEP_LAMBDA { out.set(slot, pending_[slot]); });
    out.flush(team, block);
    return {};
  }

 private:
  float* values_;
  typename Team::template Reader<float> in_;
  typename Team::Array pending_;
};

template <class Team, class Code, class Grid>
struct Encoder {
  Grid grid;
  float inverse_spacing;
  Grid* header;
  typename Team::Array values;
  typename Team::template Writer<Code> out;

  LEANSTEP_INLINE bool bends() const { return grid.bends(); }

  // The noise lies in (-0.5, 0.5).
  template <bool kMayBend, class Slot>
  LEANSTEP_INLINE void encode(Slot slot, const typename Team::Array& noise) {
    const auto code = round_to_int(grid.template locate<kMayBend>(values[slot], inverse_spacing, noise[slot]));
    out.template set<kMayBend || !std::is_same_v<Code, std::uint8_t>>(slot, code);  // only a zero lands below code 0
  }

  // Every lane has read the old header by now: fitting the grid took a reduction over values decoded with it.
  LEANSTEP_INLINE void store(Team& team, const Block& block) {
    out.flush(team, block);
    if (team.rank() == 0) *header = grid;
  }
};

// Stores a block's moments in one pass, with the same noise for each. The pass also calls beside(slot).
template <class Team, class Beside, class... Encoders>
LEANSTEP_INLINE void encode(Team& team, const Block& block, const typename Team::Array& noise, Beside beside,
                            Encoders&... encoders) {
  if ((encoders.bends() || ...)) {
    mark<Detour::kStretchedBlock>();
    team.for_each_slot(block, [&](auto slot) LEANSTEP_LAMBDA {
      (encoders.template encode<true>(slot, noise), ...);
      beside(slot);
    });
  } else {
    team.for_each_slot(block, [&](auto slot) LEANSTEP_LAMBDA {
      (encoders.template encode<false>(slot, noise), ...);
      beside(slot);
    });
  }
  (encoders.store(team, block), ...);
}

// The part that the quantized codecs share.
template <class Team, class Code, class Grid>
class Codes {
 public:
  static constexpr bool kHasPeak = false;

  LEANSTEP_INLINE void load_header() { grid_ = *header_; }
  LEANSTEP_INLINE bool bends() const { return grid_.bends(); }

  template <bool kMayBend = true>
  LEANSTEP_INLINE Moment<typename Team::Floats> decode(int slot) const {
    return {grid_.decode(in_[slot])};
  }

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

}  // namespace leanstep

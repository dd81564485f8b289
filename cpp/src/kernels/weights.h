// Reading and writing the weights and gradients of one block, as fp32.
//
// Kernels are built for two kinds of weights: fp32, and 16-bit. The second kind branches at run time on the exact
// format, which keeps the number of kernels down.
#pragma once

#include "kernels/work.h"
#include "maps/dither.h"
#include "maps/half.h"

namespace leanstep {

LEANSTEP_INLINE HalfMap half_map(const Work& work) { return {work.dtype == DType::kFloat16, work.residual_bits}; }

struct Float32Weights {
  static constexpr bool kHalf = false;
  static constexpr int kRun = 4;  // neighbouring values that a CUDA lane holds: 16 bytes of them

  static LEANSTEP_INLINE float largest(const Work& /*work*/) { return kLargestFloat; }

  template <class Team>
  class Input {
   public:
    LEANSTEP_INLINE Input(Team& team, const void* data, const Block& block)
        : in_(team, static_cast<const float*>(data), block) {}
    LEANSTEP_INLINE typename Team::Floats operator[](int slot) const { return in_[slot]; }

   private:
    typename Team::template Reader<float> in_;
  };

  // Constructing an Input only issues its loads. It is unpacked once all of a block's loads are on their way.
  template <class Team, class... Inputs>
  static LEANSTEP_INLINE void unpack(Team& /*team*/, const Work& /*work*/, const Block& /*block*/,
                                     Inputs&... /*inputs*/) {}

  // `set` changes nothing in memory. To keep the weights, call `commit` for each slot, and then `store`.
  template <class Team>
  class Output {
   public:
    LEANSTEP_INLINE Output(Team& team, const Work& work, const Block& block)
        : values_(team), out_(team, static_cast<float*>(work.weight), block) {}
    LEANSTEP_INLINE void set(int slot, typename Team::Floats weight) { values_.set(slot, weight); }
    LEANSTEP_INLINE void commit(int slot) { out_.set(slot, values_[slot]); }
    LEANSTEP_INLINE void store(Team& team, const Work& /*work*/, const Block& block, uint32_t /*phase*/) {
      out_.flush(team, block);
    }

   private:
    typename Team::Array values_;
    typename Team::template Writer<float> out_;
  };
};

struct HalfWeights {
  static constexpr bool kHalf = true;
  static constexpr int kRun = 8;

  static LEANSTEP_INLINE float largest(const Work& work) { return half_map(work).largest(); }

  template <class Team>
  class Input {
   public:
    LEANSTEP_INLINE Input(Team& team, const void* data, const Block& block)
        : in_(team, static_cast<const std::int16_t*>(data), block), values_(team) {}

    LEANSTEP_INLINE void unpack(Team& team, const Work& work, const Block& block, const void* residual = nullptr) {
      if (work.dtype == DType::kBFloat16 && residual == nullptr) {
        LEANSTEP_UNROLL
        for (int slot = 0; slot < team.slots(block); ++slot) values_.set(slot, PlainBFloat16::decode(in_[slot]));
        return;
      }
      mark<Detour::kOtherWeights>();
      if (residual == nullptr) {
        LEANSTEP_UNROLL
        for (int slot = 0; slot < team.slots(block); ++slot) {
          values_.set(slot, HalfMap{true, 0}.decode(in_[slot], typename Team::Ints(0)));
        }
      } else if (work.residual_bits == 8) {
        unpack_with(team, half_map(work), block, static_cast<const std::int8_t*>(residual));
      } else {
        unpack_with(team, half_map(work), block, static_cast<const std::int16_t*>(residual));
      }
    }

    LEANSTEP_INLINE typename Team::Floats operator[](int slot) const { return values_[slot]; }

   private:
    template <class Residual>
    LEANSTEP_INLINE void unpack_with(Team& team, HalfMap map, const Block& block, const Residual* data) {
      const typename Team::template Reader<Residual> residual(team, data, block);
      LEANSTEP_UNROLL
      for (int slot = 0; slot < team.slots(block); ++slot) values_.set(slot, map.decode(in_[slot], residual[slot]));
    }

    typename Team::template Reader<std::int16_t> in_;
    typename Team::Array values_;
  };

  template <class Team>
  static LEANSTEP_INLINE void unpack(Team& team, const Work& work, const Block& block, Input<Team>& grads) {
    grads.unpack(team, work, block);
  }
  template <class Team>
  static LEANSTEP_INLINE void unpack(Team& team, const Work& work, const Block& block, Input<Team>& weights,
                                     Input<Team>& grads) {
    weights.unpack(team, work, block, work.residual);
    grads.unpack(team, work, block);
  }

  template <class Team>
  class Output {
   public:
    LEANSTEP_INLINE Output(Team& team, const Work& /*work*/, const Block& /*block*/) : values_(team) {}
    LEANSTEP_INLINE void set(int slot, typename Team::Floats weight) { values_.set(slot, weight); }
    static LEANSTEP_INLINE void commit(int /*slot*/) {}

    LEANSTEP_INLINE void store(Team& team, const Work& work, const Block& block, uint32_t phase) {
      typename Team::template Writer<std::int16_t> out(team, static_cast<std::int16_t*>(work.weight), block);
      if (work.dtype == DType::kBFloat16 && work.residual == nullptr) {
        team.for_each_slot(block, [&](auto slot) LEANSTEP_LAMBDA {
          out.set(slot, PlainBFloat16::encode(values_[slot], noise(team, phase, slot)));
        });
      } else {
        mark<Detour::kOtherWeights>();
        const HalfMap map = half_map(work);
        team.for_each_slot(block, [&](auto slot) LEANSTEP_LAMBDA {
          typename Team::Ints code = 0;
          typename Team::Ints residual = 0;
          map.encode(values_[slot], noise(team, phase, slot), code, residual);
          out.set(slot, code);
          values_.set(slot, as_float(residual));
        });
        if (work.residual_bits == 8) store_residual(team, block, static_cast<std::int8_t*>(work.residual));
        if (work.residual_bits == 16) store_residual(team, block, static_cast<std::int16_t*>(work.residual));
      }
      out.flush(team, block);
    }

   private:
    static LEANSTEP_INLINE typename Team::Ints noise(const Team& team, uint32_t phase, int slot) {
      return WeightPhases::of_slot(team, phase, slot) & 0xffff;
    }

    template <class Residual>
    LEANSTEP_INLINE void store_residual(Team& team, const Block& block, Residual* data) {
      typename Team::template Writer<Residual> out(team, data, block);
      team.for_each_slot(block, [&](auto slot) LEANSTEP_LAMBDA { out.set(slot, as_bits(values_[slot])); });
      out.flush(team, block);
    }

    typename Team::Array values_;
  };
};

// The gradients of one block, for kernels that read nothing else.
template <class Weights, class Team>
LEANSTEP_INLINE auto read_gradients(Team& team, const Work& work, const Block& block) {
  typename Weights::template Input<Team> grads(team, work.grad, block);
  Weights::unpack(team, work, block, grads);
  return grads;
}

LEANSTEP_INLINE float read_gradient(const Work& work, int64_t index) {
  if (work.dtype == DType::kFloat32) return static_cast<const float*>(work.grad)[index];
  return half_map(work).decode(int32_t{static_cast<const std::int16_t*>(work.grad)[index]}, 0);
}

}  // namespace leanstep

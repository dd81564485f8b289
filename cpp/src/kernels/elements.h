// Turns one block of a tensor into the elements that a rule works on.
#pragma once

#include "kernels/codecs.h"
#include "kernels/factors.h"
#include "kernels/weights.h"

namespace leanstep {

template <class Team, class Update, class Formats, class Weights>
struct Elements {
  using Floats = typename Team::Floats;

  Codec<Team, Formats::kFirst> first;
  Codec<Team, Formats::kSecond> second;
  Codec<Team, Formats::kThird> third;
  typename Weights::template Input<Team> weights;
  typename Weights::template Input<Team> grads;
  std::conditional_t<Update::template kFactored<Formats>, Factors<Team>, NoFactors<Team>> factors;

  LEANSTEP_INLINE Elements(Team& team, const Work& work, const Block& block)
      : first(team, work.first, block),
        second(team, work.second, block),
        third(team, work.third, block),
        weights(team, work.weight, block),
        grads(team, work.grad, block),
        factors(team, work, block) {
    // A warp waits for a header as soon as it asks for one, so it asks last.
    first.load_header();
    second.load_header();
    third.load_header();
    Weights::unpack(team, work, block, weights, grads);
  }

  template <bool kMayBend = true>
  LEANSTEP_INLINE Element<Floats> at(int slot, float grad_gain) const {
    Element<Floats> e{weights[slot],
                      grads[slot] * grad_gain,
                      factors[slot],
                      first.decode(slot),
                      second.template decode<kMayBend>(slot),
                      third.decode(slot)};
    if constexpr (Formats::kHasRatio) e.first.value = first.scale(e.first.value, e.second.root);
    return e;
  }
};

// Advances the moments with a gradient that cannot overflow them.
template <class Update, class Formats, class Floats>
LEANSTEP_INLINE Element<Floats> advance_clamped(const typename Update::Coefficients& c, Element<Floats> e) {
  const Floats grad = e.grad;
  if constexpr (Update::kLargestGradient < kLargestFloat) e.grad = clamp(grad, Update::kLargestGradient);
  Update::template advance<Formats>(c, e);
  e.grad = grad;
  return e;
}

}  // namespace leanstep

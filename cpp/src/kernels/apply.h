// The apply phase: decode, update, encode.
#pragma once

#include "kernels/codecs.h"
#include "kernels/factors.h"
#include "kernels/weights.h"
#include "rules/rules.h"

namespace leanstep {

// Everything that one block of a tensor holds.
template <class Team, class Update, class Formats, class Weights>
struct Loaded {
  using Floats = typename Team::Floats;

  Codec<Team, Formats::kFirst> first;
  Codec<Team, Formats::kSecond> second;
  Codec<Team, Formats::kThird> third;
  typename Weights::template Input<Team> weights;
  typename Weights::template Input<Team> grads;
  std::conditional_t<Update::template kFactored<Formats>, Factors<Team>, NoFactors<Team>> factors;

  LEANSTEP_INLINE Loaded(Team& team, const Work& work, const Block& block)
      : first(team, work.first, block),
        second(team, work.second, block),
        third(team, work.third, block),
        weights(team, work.weight, block),
        grads(team, work.grad, block),
        factors(team, work, block) {
    weights.unpack(team, work, block, work.residual);
    grads.unpack(team, work, block);
  }

  LEANSTEP_INLINE Element<Floats> element(int slot, float grad_gain) const {
    Element<Floats> e{weights[slot],      grads[slot] * grad_gain, factors[slot],
                      first.decode(slot), second.decode(slot),     third.decode(slot)};
    if constexpr (Formats::kFirst == Format::kRatio8) e.first.value = e.first.value * e.second.root;
    return e;
  }
};

template <class Team>
LEANSTEP_INLINE void count_skipped_values(Team& team, Health* health, int32_t count, int64_t step) {
  if (health == nullptr) return;
  team.atomic_add(&health->skipped_values, count);
  team.atomic_set_if_zero(&health->first_bad_step, step);
}

template <class Update, class Formats, class Weights>
struct Apply {
  static constexpr KernelKey kKey{KernelKey::Kind::kApply, Weights::kHalf,   kUpdateIndex<Update>,
                                  Formats::kFirst,         Formats::kSecond, Formats::kThird};
  static constexpr int kRun = Weights::kRun;

  template <class Mask, class Floats>
  static LEANSTEP_INLINE Moment<Floats> choose(Mask mask, const Moment<Floats>& a, const Moment<Floats>& b) {
    return {select(mask, a.value, b.value), select(mask, a.root, b.root)};
  }

  // A root far below eps has no effect on the step, and would only stretch its block's grid. It becomes zero, or
  // `floor` while a first moment is stored relative to it.
  template <class Floats>
  static LEANSTEP_INLINE void make_storable(Element<Floats>& e, float floor) {
    const Floats floored = greater(e.second.root, floor);
    auto needed = e.second.root > floor;
    if constexpr (Formats::kFirst == Format::kRatio8) {
      needed = either(needed, e.first.value != 0.0F);
      e.first.value = divide(e.first.value, floored);
    }
    e.second.root = select(needed, floored, 0.0F);
  }

  // Returns how many elements each lane skipped.
  template <class Team>
  static LEANSTEP_INLINE auto step_block(Team team, const Work& work, const Record& record, const Block& block) {
    using Floats = typename Team::Floats;
    const auto c = read_as<typename Update::Coefficients>(record.coefficients);
    const float largest_weight = Weights::largest(work);
    Loaded<Team, Update, Formats, Weights> loaded(team, work, block);
    typename Weights::template Output<Team> weights(team, work, block);
    typename Team::Ints skipped = 0;

    LEANSTEP_UNROLL
    for (int slot = 0; slot < team.slots(block); ++slot) {
      const Element<Floats> old = loaded.element(slot, record.grad_gain);
      Element<Floats> e = old;
      const Floats weight = old.weight - Update::template delta<Formats>(c, e);
      // A step never writes a non-finite weight, whatever the cause.
      const auto sound = both(is_finite(old.grad), magnitude(weight) <= largest_weight);
      skipped = select(sound, skipped, skipped + 1);
      weights.set(slot, select(sound, weight, old.weight));
      e.first = choose(sound, e.first, old.first);
      e.second = choose(sound, e.second, old.second);
      e.third = choose(sound, e.third, old.third);
      if constexpr (kIsSquare<Formats::kSecond>) make_storable(e, c.eps * (1.0F / 256));
      loaded.first.collect(slot, e.first);
      loaded.second.collect(slot, e.second);
      loaded.third.collect(slot, e.third);
    }

    weights.store(team, work, block, WeightPhases::advance(record.weight_phase, block.start));
    const StateNoise noise{StatePhases::advance(record.state_phase, block.start)};
    loaded.first.store(team, block, noise, Update::kEmphasis);
    loaded.second.store(team, block, noise, Update::kEmphasis);
    loaded.third.store(team, block, noise, Update::kEmphasis);
    return skipped;
  }

  template <class Team>
  static LEANSTEP_INLINE void run(Team& team, const Context& context, const Work& work, int64_t unit) {
    const Record record = *work.record;
    if (record.skip) return;
    typename Team::Ints skipped = 0;
    for (Blocks blocks(work, unit); !blocks.done();) skipped = skipped + step_block(team, work, record, blocks.next());
    const int32_t count = team.sum(skipped);
    if (count != 0 && team.rank() == 0) {
      mark<Detour::kRare>();
      count_skipped_values(team, work.health, count, *work.step);
      if (context.skipped != nullptr) team.atomic_add(context.skipped, count);
    }
  }
};

}  // namespace leanstep

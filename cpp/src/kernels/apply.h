// The apply phase: decode, update, encode.
//
// A step never writes a non-finite weight, whatever the cause. Such an element keeps what it had, and is counted.
// The guards that see to this cost a fifth of the arithmetic, so a block is first tried without them.
#pragma once

#include "kernels/elements.h"
#include "rules/rules.h"

namespace leanstep {

template <class Team>
LEANSTEP_INLINE void count_skipped_values(Team& team, Health* health, int32_t count, int64_t step) {
  if (health == nullptr) return;
  team.atomic_add(&health->skipped_values, count);
  team.atomic_set_if_zero(&health->first_bad_step, step);
}

template <class Team, class Update, class Formats, class Weights>
class BlockStep {
 public:
  using Floats = typename Team::Floats;
  using Ints = typename Team::Ints;

  LEANSTEP_INLINE BlockStep(Team& team, const Work& work, const Record& record, const Block& block)
      : c_(read_as<typename Update::Coefficients>(record.coefficients)),
        grad_gain_(record.grad_gain),
        largest_weight_(Weights::largest(work)),
        in_(team, work, block),
        out_(team, work, block) {
    if constexpr (Formats::kHasRatio) c_.eps = storable_eps(c_.eps);
  }

  // Steps slots for as long as no guard could be needed, and returns the first that is left. The results are those of
  // step_guarded, bit for bit.
  LEANSTEP_INLINE int step_unguarded(Team& team, const Block& block) {
    if (!in_.second.bends()) return step_unguarded<false>(team, block);
    mark<Detour::kStretchedBlock>();
    return step_unguarded<true>(team, block);
  }

  // Steps the slots from `first` on, and returns the number of elements that it skipped.
  LEANSTEP_INLINE int32_t step_guarded(Team& team, const Block& block, int first) {
    Ints skipped = 0;
    LEANSTEP_UNROLL
    for (int slot = first; slot < team.slots(block); ++slot) {
      const Element<Floats> old = in_.at(slot, grad_gain_);
      Element<Floats> e = advance_clamped<Update, Formats>(c_, old);
      e.weight = e.weight - Update::template delta<Formats>(c_, e);
      const auto sound = both(is_finite(e.grad), magnitude(e.weight) <= largest_weight_);
      skipped = skipped + select(sound, Ints(0), select(team.template ramp<1>(slot) < block.count, Ints(1), Ints(0)));
      e.weight = select(sound, e.weight, old.weight);
      e.first = choose(sound, e.first, old.first);
      e.second = choose(sound, saturated(e.second), old.second);
      e.third = choose(sound, Update::kThirdIsSquare ? saturated(e.third) : e.third, old.third);
      collect(slot, e);
    }
    return team.sum(skipped);
  }

  LEANSTEP_INLINE void store(Team& team, const Work& work, const Record& record, const Block& block,
                             const typename Team::Array& noise) {
    Hints hints{Update::kEmphasis, 0};
    if constexpr (Formats::kHasSecond) hints.eps = c_.eps;
    auto first = in_.first.fit(team, block, hints);
    auto second = in_.second.fit(team, block, hints);
    auto third = in_.third.fit(team, block, hints);
    out_.store(team, work, block, WeightPhases::advance(record.weight_phase, block.start));
    encode(team, block, noise, first, second, third);
  }

 private:
  template <bool kMayBend>
  LEANSTEP_INLINE int step_unguarded(Team& team, const Block& block) {
    const float bound = lesser(largest_weight_ * largest_weight_, 0x1p40F);
    return team.speculate(
        block,
        [&](int slot) LEANSTEP_LAMBDA {
          Element<Floats> e = in_.template at<kMayBend>(slot, grad_gain_);
          Update::template advance<Formats>(c_, e);
          return e;
        },
        [&](Element<Floats>& e) LEANSTEP_LAMBDA {
          e.weight = e.weight - Update::template delta<Formats>(c_, e);
          // A huge or non-finite gradient shows in the second moment, if there is one.
          return mul_add(e.weight, e.weight, Formats::kHasSecond ? e.second.root : magnitude(e.grad)) <= bound;
        },
        [&](int slot, Element<Floats>& e) LEANSTEP_LAMBDA { collect(slot, e); });
  }

  template <class Mask>
  static LEANSTEP_INLINE Moment<Floats> choose(Mask mask, const Moment<Floats>& a, const Moment<Floats>& b) {
    return {select(mask, a.value, b.value), select(mask, a.root, b.root)};
  }

  LEANSTEP_INLINE void collect(int slot, Element<Floats>& e) {
    if constexpr (Formats::kHasRatio) e.first.value = divide(e.first.value, e.second.root + c_.eps);
    out_.set(slot, e.weight);
    in_.first.collect(slot, e.first);
    in_.second.collect(slot, e.second);
    in_.third.collect(slot, e.third);
  }

  typename Update::Coefficients c_;
  float grad_gain_;
  float largest_weight_;
  Elements<Team, Update, Formats, Weights> in_;
  typename Weights::template Output<Team> out_;
};

template <class Update, class Formats, class Weights>
struct Apply {
  static constexpr KernelKey kKey{KernelKey::Kind::kApply, Weights::kHalf,   kUpdateIndex<Update>,
                                  Formats::kFirst,         Formats::kSecond, Formats::kThird};
  static constexpr int kRun = Weights::kRun;

  // Returns the number of elements that it skipped.
  template <class Team>
  static LEANSTEP_INLINE int32_t step_block(Team team, const Work& work, const Record& record, const Block& block,
                                            const typename Team::Array& noise) {
    using Stepper = BlockStep<Team, Update, Formats, Weights>;
    if constexpr (Team::kSpeculatesWholeBlocks) {
      // The hot path is compiled for whole blocks alone. Anything else starts again, loading value by value.
      if (block.whole) {
        const Block whole = block.known_whole();
        Stepper step(team, work, record, whole);
        if (step.step_unguarded(team, whole) != 0) {
          step.store(team, work, record, whole, noise);
          return 0;
        }
      }
      mark<Detour::kRare>();
    }
    const Block any = block.maybe_ragged();
    Stepper step(team, work, record, any);
    const int left = Team::kSpeculatesWholeBlocks ? 0 : step.step_unguarded(team, any);
    const int32_t skipped = __builtin_expect(left < team.slots(any), 0) ? step.step_guarded(team, any, left) : 0;
    step.store(team, work, record, any, noise);
    return skipped;
  }

  template <class Team>
  static LEANSTEP_INLINE void run(Team& team, const Context& context, const Work& work, int64_t unit) {
    const Record record = *work.record;
    if (record.skip) return;
    typename Team::Array noise(team);
    if constexpr (Formats::kQuantized) fill_with_noise(team, noise, record.state_phase);

    int32_t skipped = 0;
    for (Blocks blocks(work, unit); !blocks.done();) {
      skipped += step_block(team, work, record, blocks.next(), noise);
    }
    if (skipped != 0 && team.rank() == 0) {
      mark<Detour::kRare>();
      count_skipped_values(team, work.health, skipped, *work.step);
      if (context.skipped != nullptr) team.atomic_add(context.skipped, skipped);
    }
  }
};

}  // namespace leanstep

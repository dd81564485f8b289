// The apply phase. A first pass over a block finds its new moments and weights, and a second encodes and stores them.
//
// A step never writes a non-finite weight, whatever the cause. Such an element keeps what it had, and is counted.
// The guards that see to this are costly, so a block is first tried without them.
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

  LEANSTEP_INLINE BlockStep(Team& team, const Work& work, const Updater<Update, Formats>& updater, const Block& block)
      : updater_(updater), largest_weight_(Weights::largest(work)), in_(team, work, block), out_(team, work, block) {}

  // Changes nothing in memory. Returns whether all values were small enough that no guard could have been needed, and
  // then the results are those of step_guarded, bit for bit. Otherwise it is ready for step_guarded.
  LEANSTEP_INLINE bool try_unguarded(Team& team, const Block& block, float safe_square) {
    // One sum bounds the squares of the new weights, and the other the gradients. A huge or non-finite one shows in a
    // second moment's root, or in a first moment that no factor has scaled, and a codec may know their peaks anyway.
    constexpr bool kFirstShowsGrad = decltype(in_.first)::kHasPeak && !Update::template kFactored<Formats>;
    const auto fresh = in_;
    Floats weights = 0.0F;
    Floats grads = 0.0F;
    in_.update_unguarded(
        team, block, updater_,
        [&](const Element<Floats>& e) LEANSTEP_LAMBDA {
          if constexpr (!Formats::kHasSecond && !kFirstShowsGrad) grads = mul_add(e.grad, e.grad, grads);
        },
        [&](int slot, Element<Floats>& e) LEANSTEP_LAMBDA {
          if constexpr (Formats::kSecond == Format::kFloat32) grads = grads + e.second.root;
          collect_early(slot, e);
        },
        [&](int slot, const Element<Floats>& e) LEANSTEP_LAMBDA {
          in_.first.collect(slot, e.first);
          const Floats weight = updater_.moved(e.weight, e.direction);
          out_.set(slot, weight);
          weights = mul_add(weight, weight, weights);
        });
    if constexpr (kFirstShowsGrad) grads = mul_add(in_.first.peak(), in_.first.peak(), grads);
    if constexpr (decltype(in_.second)::kHasPeak) grads = grads + in_.second.peak();
    if (__builtin_expect(team.all(weights + grads < safe_square), 1)) return true;
    in_ = fresh;
    return false;
  }

  // Returns the number of elements that it skipped.
  LEANSTEP_INLINE int32_t step_guarded(Team& team, const Block& block) {
    Ints skipped = 0;
    LEANSTEP_UNROLL
    for (int slot = 0; slot < team.slots(block); ++slot) {
      const Element<Floats> old = in_.at(slot, updater_);
      Element<Floats> e = old;
      updater_.update_clamped(e);
      const Floats weight = updater_.moved(e.weight, e.direction);
      const auto sound = both(is_finite(e.grad), magnitude(weight) <= largest_weight_);
      skipped = skipped + select(sound, Ints(0), select(team.template ramp<1>(slot) < block.count, Ints(1), Ints(0)));
      out_.set(slot, select(sound, weight, old.weight));
      e.first = choose(sound, e.first, old.first);
      e.second = choose(sound, saturated(e.second), old.second);
      e.third = choose(sound, Update::kThirdIsSquare ? saturated(e.third) : e.third, old.third);
      collect_early(slot, e);
      in_.first.collect(slot, e.first);
    }
    return team.sum(skipped);
  }

  LEANSTEP_INLINE void store(Team& team, const Work& work, const Record& record, const Block& block,
                             const typename Team::Array& noise) {
    Hints hints{Update::kEmphasis, 0, updater_.per_first_unit};
    if constexpr (Formats::kHasSecond) hints.eps = updater_.c.eps;
    auto first = in_.first.fit(team, block, hints);
    auto second = in_.second.fit(team, block, hints);
    auto third = in_.third.fit(team, block, hints);
    encode(team, block, noise, [&](int slot) LEANSTEP_LAMBDA { out_.commit(slot); }, first, second, third);
    out_.store(team, work, block, WeightPhases::advance(record.weight_phase, block.start));
  }

 private:
  template <class Mask>
  static LEANSTEP_INLINE Moment<Floats> choose(Mask mask, const Moment<Floats>& a, const Moment<Floats>& b) {
    return {select(mask, a.value, b.value), select(mask, a.root, b.root)};
  }

  // Collects all but the first moment, which may have to wait for a division.
  LEANSTEP_INLINE void collect_early(int slot, Element<Floats>& e) {
    if constexpr (Formats::kHasRatio) e.first.value = divide(e.first.value, e.second.root + updater_.c.eps);
    in_.second.collect(slot, e.second);
    in_.third.collect(slot, e.third);
  }

  const Updater<Update, Formats>& updater_;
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
  static LEANSTEP_INLINE int32_t step_block(const Team& outer, const Work& work, const Record& record,
                                            const Updater<Update, Formats>& updater, float safe_square,
                                            const Block& block, const typename Team::Array& noise) {
    using Stepper = BlockStep<Team, Update, Formats, Weights>;
    // On a GPU the hot path is compiled apart, for whole blocks alone. Anything else is loaded value by value.
    if constexpr (Team::kNeedsWholeBlocks) {
      if (__builtin_expect(block.whole, 1)) {
        Team team = outer;
        const Block whole = block.known_whole();
        Stepper step(team, work, updater, whole);
        if (__builtin_expect(step.try_unguarded(team, whole, safe_square), 1)) {
          step.store(team, work, record, whole, noise);
          return 0;
        }
      }
      mark<Detour::kRare>();
    }
    Team team = outer;
    const Block any = block.maybe_ragged();
    Stepper step(team, work, updater, any);
    const bool done = !Team::kNeedsWholeBlocks && step.try_unguarded(team, any, safe_square);
    const int32_t skipped = __builtin_expect(done, 1) ? 0 : step.step_guarded(team, any);
    step.store(team, work, record, any, noise);
    return skipped;
  }

  // Takes several units at once, if asked, and then sets up only once.
  template <class Team>
  static LEANSTEP_INLINE void run(Team& team, const Context& context, const Work& work, int64_t unit, int units = 1) {
    const Record record = *work.record;
    if (record.skip) return;
    const Updater<Update, Formats> updater(record);
    const float safe_square = updater.safe_square(Weights::largest(work));
    typename Team::Array noise(team);
    if constexpr (Formats::kQuantized) fill_with_noise(team, noise, record.state_phase);

    int32_t skipped = 0;
    for (Blocks blocks(work, unit, units); !blocks.done();) {
      skipped += step_block(team, work, record, updater, safe_square, blocks.next(), noise);
    }
    if (skipped != 0 && team.rank() == 0) {
      mark<Detour::kRare>();
      count_skipped_values(team, work.health, skipped, *work.step);
      if (context.skipped != nullptr) team.atomic_add(context.skipped, skipped);
    }
  }
};

}  // namespace leanstep

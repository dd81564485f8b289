// Moves the weights of schedule-free AdamW from y to x, or back. It changes no moment.
//
// Both ways add the same amount, with opposite signs, and round to nearest even. So a trip there and back can move a
// weight only where x has a coarser last place than y, by half of that place, and further trips do not add to it.
#pragma once

#include "kernels/codecs.h"
#include "kernels/weights.h"
#include "rules/schedule_free.h"

namespace leanstep {

template <Format kFormat, class Weights>
struct SwitchMode {
  static constexpr KernelKey kKey{KernelKey::Kind::kSwitchMode, Weights::kHalf, 0, kFormat};
  static constexpr int kRun = Weights::kRun;
  using Args = SwitchModeArgs;

  template <class Team>
  static LEANSTEP_INLINE void run(Team& team, const Args& tensor, int64_t unit) {
    const float shift = ScheduleFreeRule::mode_shift(tensor.options);
    for (Blocks blocks(tensor, unit); !blocks.done();) {
      Team inner = team;
      const Block block = blocks.next();
      Codec<Team, kFormat> lead(inner, tensor.first, block);
      const typename Weights::template Input<Team> input(inner, tensor, block,
                                                         [&]() LEANSTEP_LAMBDA { lead.load_header(); });
      typename Team::Array weights(inner);
      team.for_each_slot(block, [&](int slot) LEANSTEP_LAMBDA {
        const auto old = input[slot].weight;
        const auto moved = mul_add(lead.decode(slot).value, shift, old);
        weights.set(slot, select(magnitude(moved) <= Weights::largest(tensor), moved, Weights::unchanged(tensor, old)));
      });
      Weights::template store<Team, NoWeightNoise>(inner, tensor, block, weights, {});
    }
  }
};

}  // namespace leanstep

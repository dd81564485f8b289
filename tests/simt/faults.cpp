#include "faults.h"

#include "team.h"

namespace leanstep::simt {
namespace {

using Team = cuda::Team<4>;

float* floats(const cuda::Batch& batch) { return static_cast<float*>(batch.works[0].weight); }

}  // namespace

void sum_whole_block(cuda::Batch batch) {
  if (threadIdx.x >= kLanes) return;
  Team team(static_cast<int>(threadIdx.x));
  const Team::Reader<float> values(team, floats(batch), Block{0, 0, kBlockSize, true});
  float sum = 0;
  for (int slot = 0; slot < Team::kSlots; ++slot) sum += values[slot];
  sum = Team::sum(sum);
  if (team.rank() == 0) floats(batch)[0] = sum;
}

void exit_before_collective(cuda::Batch batch) {
  if (threadIdx.x == 7) return;
  floats(batch)[0] = Team::sum(1.0F);
}

void collectives_in_two_branches(cuda::Batch batch) {
  if (threadIdx.x % 2 == 0) {
    floats(batch)[0] = Team::sum(1.0F);
  } else {
    floats(batch)[1] = Team::sum(2.0F);
  }
}

void overflow_an_int(cuda::Batch batch) { floats(batch)[0] = to_float(as_bits(floats(batch)[0]) * 4); }

void race_on_header(cuda::Batch batch) {
  if (threadIdx.x < kLanes) floats(batch)[threadIdx.x] = floats(batch)[0] + (threadIdx.x == 0 ? 1.0F : 0.0F);
}

}  // namespace leanstep::simt

// Small kernels with planted faults, which show that the emulator can fail. Each takes floats at works[0].weight.
#pragma once

#include "batch.h"

namespace leanstep::simt {

// Sound for 256 aligned floats: replaces the first with their sum.
void sum_whole_block(cuda::Batch batch);

void exit_before_collective(cuda::Batch batch);
void collectives_in_two_branches(cuda::Batch batch);
void overflow_an_int(cuda::Batch batch);

// Lane 0 increments the first float while the others copy it to their own places.
void race_on_header(cuda::Batch batch);

}  // namespace leanstep::simt

// Hands kernels to the back end of a device.
#pragma once

#include <initializer_list>
#include <vector>

#include "host/layout.h"
#include "kernels/work.h"

namespace leanstep {

void launch(KernelKey key, const Context& context, const std::vector<Job>& jobs, Device device,
            const Execution& execution);

// Fills in how `work` is cut into blocks and units.
void cut_into_blocks(Work& work, Rows rows);

// Sets work.aligned from the buffers that `work` now points to.
void note_alignment(Work& work);

}  // namespace leanstep

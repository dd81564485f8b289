// Converts a parameter's state to the layout that other options call for, as the Python classes do.
#pragma once

#include <string>
#include <vector>

#include "owning/state.h"

namespace leanstep::owning {

// What `state` would become under these options. Its order in memory stays, because headers describe codes in that
// order; a step copes with a weight that lies otherwise.
std::vector<StateSpec> layout_for(const State& state, const Options& options, const Storage& storage, Tensor weight);

// The moments of `wanted` that `present` does not have.
std::vector<std::string> missing_moments(const std::vector<StateSpec>& wanted, const std::vector<StateSpec>& present);

// Takes and returns state on the CPU. A moment is copied if its format stays, goes through float32 if not, and starts
// afresh if `old` lacks it. `old` may come from a file: any tensor in it that does not fit is an error.
State conform(State old, const std::vector<StateSpec>& specs, const Dims& weight_shape, const Execution& execution);

}  // namespace leanstep::owning

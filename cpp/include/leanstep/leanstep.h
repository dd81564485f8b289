// The whole public interface. It uses no torch, Python or CUDA types.
#pragma once

#include "leanstep/errors.h"     // IWYU pragma: export
#include "leanstep/optimizer.h"  // IWYU pragma: export
#include "leanstep/options.h"    // IWYU pragma: export
#include "leanstep/quantize.h"   // IWYU pragma: export
#include "leanstep/runtime.h"    // IWYU pragma: export
#include "leanstep/state.h"      // IWYU pragma: export
#include "leanstep/step.h"       // IWYU pragma: export
#include "leanstep/tensor.h"     // IWYU pragma: export

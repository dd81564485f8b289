// What the host needs to know of a rule, without knowing which it is.
#pragma once

#include "kernels/work.h"
#include "rules/rule.h"

namespace leanstep {

struct RuleFacts {
  int rule = 0;
  int update = 0;
  Needs needs;
  bool maximize = false;
};

RuleFacts facts_of(const Options& options);

// A scalar that a kernel on `device` can read: one in host memory is read now. Throws if it is on another GPU.
Scalar readable_on(Device device, const Scalar& scalar, const char* name);

// Validates the options and stores them in context.options, with every scalar readable on `device`.
void pack_options(const Options& options, Device device, Context& context);

}  // namespace leanstep

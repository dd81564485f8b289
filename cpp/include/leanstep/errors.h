// Everything that leanstep throws derives from Error.
#pragma once

#include <stdexcept>

namespace leanstep {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A value, shape or size is wrong. Nothing has changed.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

// A dtype or device that this build cannot step. Nothing has changed.
class Unsupported : public Error {
 public:
  using Error::Error;
};

// The CUDA runtime reported a failure.
class DeviceError : public Error {
 public:
  using Error::Error;
};

// An Optimizer met NaN or infinite gradients, and its Settings say to stop.
class NonFiniteError : public Error {
 public:
  using Error::Error;
};

// A state file cannot be written or read, is damaged, or is for other parameters. Nothing has changed.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

}  // namespace leanstep

// Assertions that the GoogleTest files share.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <string>

#include "model.h"

namespace leanstep::test {

template <class Expected>
testing::AssertionResult throws(const std::string& words, const std::function<void()>& action) {
  try {
    action();
  } catch (const Expected& error) {
    if (std::string(error.what()).find(words) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

#define EXPECT_ERROR(Expected, words, ...) EXPECT_TRUE(throws<Expected>(words, [&] { __VA_ARGS__; }))

// How far `found` is from `wanted`, as a share of how far that has come from `start`.
template <class Wanted>
double relative_error(const Floats& found, const Wanted& wanted, const Floats& start) {
  double error = 0;
  double travelled = 0;
  for (std::size_t i = 0; i < found.size(); ++i) {
    error += std::pow(found[i] - wanted[i], 2);
    travelled += std::pow(wanted[i] - start[i], 2);
  }
  return std::sqrt(error / travelled);
}

// What this process computes for each element-wise rule and format, a line each. `leanstep_tests --digests` prints it.
std::string digests();

}  // namespace leanstep::test

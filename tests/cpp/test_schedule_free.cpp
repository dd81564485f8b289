// The two modes of schedule-free AdamW. tests/python/test_cpp_parity.py holds its steps to Python's bits.
#include "checks.h"

namespace leanstep::test {
namespace {

TEST(ScheduleFree, StepsOnlyInTrainMode) {
  Training training(ScheduleFreeOptions{});
  EXPECT_ERROR(InvalidArgument, "train()", training.run(1));
  EXPECT_ERROR(InvalidArgument, "Call train or eval",
               training.optimizer.set_options(0, options_of(ScheduleFreeOptions{}, {{"train_mode", 1}})));
  training.optimizer.train();
  training.run(1);
  EXPECT_EQ(training.optimizer.step_count(0), 1);
}

// Under one gradient, z moves by lr at each step. x is the mean of z, and y lies a tenth of the way from x to z.
TEST(ScheduleFree, EvalModeHasTheAverage) {
  Training training(options_of(ScheduleFreeOptions{}, {{"lr", 0.01}, {"train_mode", 1}}), {32});
  const float start = training.model.weights[0][0];
  for (Floats& grad : training.model.grads) std::fill(grad.begin(), grad.end(), 1.0F);
  for (int step = 0; step < 9; ++step) training.optimizer.step();
  EXPECT_NEAR(start - training.model.weights[0][0], 0.054, 1e-6);
  for (int twice = 0; twice < 2; ++twice) training.optimizer.eval();
  EXPECT_NEAR(start - training.model.weights[0][0], 0.05, 1e-6);

  Training resumed(ScheduleFreeOptions{}, {32}, {}, training.model);
  load(resumed.optimizer, saved(training.optimizer));
  resumed.optimizer.train();
  EXPECT_NEAR(start - resumed.model.weights[0][0], 0.054, 1e-6);
}

}  // namespace
}  // namespace leanstep::test

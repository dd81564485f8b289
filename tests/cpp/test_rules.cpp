// Each rule against its equations in float64, so that a build without Python is tested too.
#include <numeric>

#include "checks.h"

namespace leanstep::test {
namespace {

using Doubles = std::vector<double>;

double norm(const Doubles& x) { return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0)); }
double average(double& mean, double x, double beta) { return mean = beta * mean + (1 - beta) * x; }

// The running average of a matrix's squares, by row and column. With sums where the papers have means, which cancels.
struct Factored {
  Factored(std::size_t count, std::size_t width) : rows(count / width), columns(width) {}

  void take(const Doubles& x, double beta, double eps) {
    for (double& sum : rows) sum *= beta;
    for (double& sum : columns) sum *= beta;
    for (std::size_t i = 0; i < x.size(); ++i) {
      rows[i / columns.size()] += (1 - beta) * (x[i] * x[i] + eps);
      columns[i % columns.size()] += (1 - beta) * (x[i] * x[i] + eps);
    }
    total = std::accumulate(rows.begin(), rows.end(), 0.0);
  }

  double root(std::size_t i) const { return std::sqrt(rows[i / columns.size()] * columns[i % columns.size()] / total); }

  Doubles rows, columns;
  double total = 0;
};

// One matrix under the options of cases().
struct Reference {
  Reference(const Floats& start, std::size_t width)
      : w(start.begin(), start.end()), m(w.size()), v(m), third(m), squares(w.size(), width), deviations(squares) {}

  void step(const std::string& name, const Floats& grad) {
    const Doubles g(grad.begin(), grad.end());
    ++t;
    if (name == "lamb") return lamb(g);
    if (name == "lars") return lars(g);
    if (name == "adafactor") return adafactor(g);
    if (name == "came") return came(g);
    for (std::size_t i = 0; i < w.size(); ++i) w[i] -= change(name, i, g[i]);
  }

  double mean(std::size_t i, double g) { return average(m[i], g, 0.9) / (1 - std::pow(0.9, t)); }
  double root(double square) const { return std::sqrt(square / (1 - std::pow(0.999, t))); }
  double rms(std::size_t i, double g) { return root(average(v[i], g * g, 0.999)); }

  double change(const std::string& name, std::size_t i, double g) {
    if (name == "adamw") return 1e-3 * (mean(i, g) / (rms(i, g) + 1e-8) + 0.1 * w[i]);
    if (name == "ademamix") {
      return 1e-3 * ((mean(i, g) + 5 * average(third[i], g, 0.9999)) / (rms(i, g) + 1e-8) + 0.1 * w[i]);
    }
    if (name == "lion") {
      const double blend = 0.9 * m[i] + 0.1 * g;
      average(m[i], g, 0.99);
      return 1e-3 * ((blend > 0) - (blend < 0) + 0.1 * w[i]);
    }
    g += 0.01 * w[i];
    if (name == "amsgrad") {
      third[i] = std::max(third[i], average(v[i], g * g, 0.999));
      return 1e-3 * mean(i, g) / (root(third[i]) + 1e-8);
    }
    if (name == "sgd") return 0.1 * (m[i] = 0.9 * m[i] + g);
    if (name == "adagrad") return 1e-2 * g / (std::sqrt(1e-4 + (v[i] += g * g)) + 1e-10);
    const double variance = average(v[i], g * g, 0.99) - std::pow(average(third[i], g, 0.99), 2);  // rmsprop
    return 1e-4 * (m[i] = 0.9 * m[i] + g / (std::sqrt(variance) + 1e-8));
  }

  void lamb(const Doubles& g) {
    Doubles direction(w.size());
    for (std::size_t i = 0; i < w.size(); ++i) direction[i] = mean(i, g[i]) / (rms(i, g[i]) + 1e-6) + 0.01 * w[i];
    const double trust = norm(w) / norm(direction);
    for (std::size_t i = 0; i < w.size(); ++i) w[i] -= 0.01 * trust * direction[i];
  }

  void lars(const Doubles& g) {
    const double trust = 0.01 * norm(w) / (norm(g) + 0.01 * norm(w) + 1e-8);
    for (std::size_t i = 0; i < w.size(); ++i) w[i] -= m[i] = 0.9 * m[i] + trust * (g[i] + 0.01 * w[i]);
  }

  double root_count() const { return std::sqrt(static_cast<double>(w.size())); }

  Doubles clipped_update(const Doubles& g, double beta) {
    squares.take(g, beta, 1e-30);
    Doubles update(w.size());
    for (std::size_t i = 0; i < w.size(); ++i) update[i] = g[i] / squares.root(i);
    const double clip = std::max(1.0, norm(update) / root_count());
    for (double& value : update) value /= clip;
    return update;
  }

  void adafactor(const Doubles& g) {
    const Doubles update = clipped_update(g, 1 - std::pow(t, -0.8));
    const double size = std::min(1e-2, 1 / std::sqrt(t)) * std::max(1e-3, norm(w) / root_count());
    for (std::size_t i = 0; i < w.size(); ++i) w[i] -= average(m[i], size * update[i], 0.9) + size * 0.1 * w[i];
  }

  void came(const Doubles& g) {
    Doubles gaps = clipped_update(g, 0.999);
    for (std::size_t i = 0; i < w.size(); ++i) gaps[i] -= average(m[i], gaps[i], 0.9);
    deviations.take(gaps, 0.9, 1e-16);
    for (std::size_t i = 0; i < w.size(); ++i) w[i] -= 2e-4 * (m[i] / deviations.root(i) + 0.1 * w[i]);
  }

  Doubles w, m, v, third;
  Factored squares, deviations;
  double t = 0;
};

// Neither side ever sees the other's state.
void expect_follows(const Case& each, int steps, int state_bits, double tolerance) {
  Training training(each.options, {state_bits}, {}, Model({{33, 130}}));
  const Floats start = training.model.weights[0];
  Reference reference(start, 130);
  for (int step = 0; step < steps; ++step) {
    training.run(1);
    reference.step(each.name, training.model.grads[0]);
  }
  EXPECT_LT(relative_error(training.model.weights[0], reference.w, start), tolerance) << each.name;
}

// The Python tests hold every rule to float64, and the C++ optimizer to Python's bits. This much needs no Python.
TEST(Rules, EveryRuleStepsAgainstTheGradient) {
  for (const std::string& rule : rule_names()) {
    Training training(default_options(rule), {}, {}, Model({{33, 130}}));
    training.optimizer.set_orthogonalize([](const std::vector<MuonMatrix>& /*matrices*/) {});
    training.optimizer.set_options(0, options_of(training.optimizer.options(), {{"weight_decay", 0}}));
    training.optimizer.train();
    training.run(1);
    const Floats start = Model().weights[0];
    for (std::size_t i = 0; i < start.size(); ++i)
      ASSERT_LE((training.model.weights[0][i] - start[i]) * training.model.grads[0][i], 1e-8) << rule;
    EXPECT_NE(training.model.weights[0], start) << rule;
  }
}

TEST(Rules, FollowFloat64WithFloat32State) {
  for (const Case& each : cases()) expect_follows(each, 20, 32, 1e-5);
}

TEST(Rules, StayCloseWith8BitState) {
  for (const Case& each : cases()) expect_follows(each, 20, 8, 0.05);
}

TEST(Rules, AdamWDoesNotDrift) {
  expect_follows(cases()[0], 300, 32, 1e-5);
  expect_follows(cases()[0], 300, 8, 0.02);
}

}  // namespace
}  // namespace leanstep::test

// Weights and reproducible gradients for the tests, with an optimizer over them.
#pragma once

#include <leanstep/leanstep.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace leanstep::test {

using Floats = std::vector<float>;

// From -1 to 1, and the same on every platform.
inline float noise(std::uint64_t stream, std::uint64_t index) {
  std::uint64_t x = (stream * 1000003 + index + 1) * 0x9e3779b97f4a7c15U;
  x = (x ^ (x >> 31U)) * 0xbf58476d1ce4e5b9U;
  return static_cast<float>(x >> 40U) * 0x1p-23F - 1;
}

// A rule's defaults, with some options changed.
inline Options options_of(const Options& base, const std::map<std::string, double>& changes) {
  const std::vector<std::string> names = option_names(rule_name(base));
  std::vector<Scalar> values = option_values(base);
  for (const auto& [name, value] : changes)
    values.at(std::find(names.begin(), names.end(), name) - names.begin()) = value;
  return make_options(rule_name(base), values);
}

inline Options adamw(double lr = 1e-3) {
  return options_of(AdamOptions{}, {{"lr", lr}, {"weight_decay", 0.1}, {"decoupled_weight_decay", 1}});
}

struct Case {
  std::string name;
  Options options;
  bool elementwise = true;
};

// Each rule that needs only `step`, with weight decay and with every moment that it can keep.
inline std::vector<Case> cases() {
  return {
      {"adamw", adamw()},
      {"amsgrad", options_of(AdamOptions{}, {{"amsgrad", 1}, {"weight_decay", 0.01}})},
      {"sgd", options_of(SgdOptions{}, {{"lr", 0.1}, {"momentum", 0.9}, {"weight_decay", 0.01}})},
      {"rmsprop",
       options_of(RmspropOptions{}, {{"lr", 1e-4}, {"momentum", 0.9}, {"centered", 1}, {"weight_decay", 0.01}})},
      {"adagrad", options_of(AdagradOptions{}, {{"initial_accumulator_value", 1e-4}, {"weight_decay", 0.01}})},
      {"lion", options_of(LionOptions{}, {{"lr", 1e-3}, {"weight_decay", 0.1}})},
      {"ademamix", options_of(AdemamixOptions{}, {{"weight_decay", 0.1}})},
      {"lamb", options_of(LambOptions{}, {{"lr", 0.01}}), false},
      {"lars", options_of(LarsOptions{}, {{"trust_coeff", 0.01}, {"momentum", 0.9}, {"weight_decay", 0.01}}), false},
      {"adafactor", options_of(AdafactorOptions{}, {{"beta1", 0.9}, {"weight_decay", 0.1}}), false},
      {"came", options_of(CameOptions{}, {{"beta3", 0.9}, {"weight_decay", 0.1}}), false}};
}

// Weights near 0.1, and gradients near 0.01 that drift one way. A 16-bit model lives in the first half of each buffer.
struct Model {
  explicit Model(std::vector<Dims> own_shapes = {{33, 130}, {7}}, DType own_dtype = DType::kFloat32)
      : shapes(std::move(own_shapes)), dtype(own_dtype) {
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      grads.emplace_back(shapes[i].product());
      Floats& weight = weights.emplace_back(shapes[i].product());
      for (std::size_t j = 0; j < weight.size(); ++j) weight[j] = noise(i, j) / 8;
      narrow(weight);
    }
  }

  void draw_gradients(std::uint64_t step) {
    for (std::size_t i = 0; i < grads.size(); ++i) {
      for (std::size_t j = 0; j < grads[i].size(); ++j) {
        grads[i][j] = (noise(100 * (step + 1) + i, j) + noise(50 + i, j)) / 64;
      }
      narrow(grads[i]);
    }
  }

  Tensor view(Floats& values, std::size_t i) const { return {values.data(), dtype, shapes[i]}; }

  std::vector<Trainable> parameters() {
    std::vector<Trainable> all;
    all.reserve(shapes.size());
    for (std::size_t i = 0; i < shapes.size(); ++i) all.push_back({view(weights[i], i), view(grads[i], i)});
    return all;
  }

  std::vector<Dims> shapes;
  DType dtype;
  std::vector<Floats> weights, grads;

 private:
  // Keeps the top half of each float, which is a finite number as bfloat16 and as float16.
  void narrow(Floats& values) const {
    if (dtype == DType::kFloat32) return;
    auto* bytes = reinterpret_cast<char*>(values.data());
    for (std::size_t j = 0; j < 2 * values.size(); ++j) bytes[j] = bytes[j / 2 * 4 + 2 + j % 2];
  }
};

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

inline std::string saved(const Optimizer& optimizer, const Execution& execution = {}) {
  std::ostringstream out;
  optimizer.save(out, execution);
  return out.str();
}

inline void load(Optimizer& optimizer, const std::string& bytes, const Execution& execution = {}) {
  std::istringstream in(bytes);
  optimizer.load(in, execution);
}

struct Training {
  explicit Training(const Options& options = adamw(), const Storage& storage = {}, const Settings& settings = {},
                    Model start = Model())
      : model(std::move(start)), optimizer(model.parameters(), options, storage, settings) {}

  void run(int count, const Execution& execution = {}) {
    for (int i = 0; i < count; ++i) {
      model.draw_gradients(steps++);
      optimizer.step(execution);
    }
  }

  Model model;
  Optimizer optimizer;
  std::uint64_t steps = 0;
};

}  // namespace leanstep::test

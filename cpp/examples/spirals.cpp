// Trains a network to tell three spirals apart with 8-bit AdamW, then repeats the second half from a checkpoint.
// Usage: spirals [STATE_FILE]
#include <leanstep/leanstep.h>

#include <cmath>
#include <cstdio>
#include <string>

#include "network.h"

namespace {

constexpr int kSteps = 400;
constexpr double kPi = 3.141592653589793;

std::vector<Example> spiral_points(std::size_t count, int seed) {
  std::mt19937 random(static_cast<unsigned>(seed));
  std::vector<Example> points;
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t arm = i % 3;
    const float radius = 1.1F + uniform(random);
    const auto angle = static_cast<float>(2 * kPi * static_cast<double>(arm) / 3 + 3 * radius + 0.4 * uniform(random));
    points.push_back({{radius * std::cos(angle), radius * std::sin(angle)}, arm});
  }
  return points;
}

leanstep::Trainable view(Vector& weight, Vector& grad, const leanstep::Dims& shape, const std::string& name) {
  return {{weight.data(), leanstep::DType::kFloat32, shape},
          leanstep::Tensor{grad.data(), leanstep::DType::kFloat32, shape},
          name};
}

// Matrices decay, and biases do not.
leanstep::Optimizer make_optimizer(Network& network) {
  leanstep::Group biases{{}, leanstep::adamw(1e-3, 0)};
  leanstep::Group matrices{{}, leanstep::adamw(1e-3, 0.01)};
  for (Layer& layer : network.layers) {
    const std::string name = "layer" + std::to_string(biases.parameters.size());
    const auto rows = static_cast<std::int64_t>(layer.bias.size());
    const auto columns = static_cast<std::int64_t>(layer.columns);
    matrices.parameters.push_back(view(layer.weight, layer.weight_grad, {rows, columns}, name + ".weight"));
    biases.parameters.push_back(view(layer.bias, layer.bias_grad, {rows}, name + ".bias"));
  }
  leanstep::Settings settings;
  settings.max_grad_norm = 1;
  return leanstep::Optimizer({matrices, biases}, settings);
}

// Goes on from wherever the optimizer is. Returns the loss on points that it never trains on.
double train_until(int last_step, Network& network, leanstep::Optimizer& optimizer) {
  for (auto step = static_cast<int>(optimizer.step_count(0)); step < last_step; ++step) {
    network.backward(spiral_points(48, step));
    optimizer.set_lr(0.005 * (1 + std::cos(kPi * step / kSteps)));
    optimizer.step();
  }
  const double loss = network.backward(spiral_points(600, -1));
  std::printf("step %3d: held-out loss %.4f\n", last_step, loss);
  return loss;
}

bool run(const std::string& state_file) {
  Network network({2, 96, 96, 3});
  leanstep::Optimizer optimizer = make_optimizer(network);
  std::printf("leanstep %s on %s, with %zu bytes of state\n", leanstep::version(),
              leanstep::cpu_instruction_set().c_str(), optimizer.state_bytes());
  const double first_loss = train_until(0, network, optimizer);
  train_until(kSteps / 2, network, optimizer);
  optimizer.save(state_file);
  Network restored = network;  // the weights are the trainer's to save
  const double last_loss = train_until(kSteps, network, optimizer);

  std::printf("resuming from %s\n", state_file.c_str());
  leanstep::Optimizer resumed = make_optimizer(restored);
  resumed.load(state_file);
  train_until(kSteps, restored, resumed);
  bool same = true;
  for (std::size_t i = 0; i < network.layers.size(); ++i) {
    same = same && network.layers[i].weight == restored.layers[i].weight;
  }
  std::printf("the resumed run ends with %s weights\n", same ? "the same" : "other");
  return same && last_loss < first_loss / 20;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc > 1 ? argv[1] : "spirals.state") ? 0 : 1;
  } catch (const leanstep::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}

// The owning optimizer on a GPU, against itself on the CPU. Without a GPU it exits with 77, which CTest calls a skip.
//
// This is a program of its own, without GoogleTest, because a GPU machine is often offline and has only a toolkit.
#include <cuda_runtime_api.h>

#include <functional>
#include <iostream>
#include <stdexcept>

#include "model.h"

namespace leanstep::test {
namespace {

void ok(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void require(bool holds, const char* condition, int line) {
  if (!holds) throw std::runtime_error("line " + std::to_string(line) + ": expected " + condition);
}
#define REQUIRE(condition) require(condition, #condition, __LINE__)

// Uses the last GPU while the first is current, and a stream that does not wait for the default one.
struct Gpu {
  explicit Gpu(int gpu_count) : device(Device::cuda(gpu_count - 1)) {
    ok(cudaSetDevice(device.index));
    ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    execution.stream = stream;
    parameters = host.parameters();
    for (Trainable& each : parameters) {
      each.weight.device = device;
      Tensor grad = each.weight;
      for (Tensor* tensor : {&each.weight, &grad}) ok(cudaMalloc(&tensor->data, 4 * tensor->shape.product()));
      each.grad = grad;
      grads.push_back(grad.data);
    }
    ok(cudaSetDevice(0));
    for (std::size_t i = 0; i < parameters.size(); ++i) copy(parameters[i].weight.data, host.weights[i].data(), i);
  }
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  ~Gpu() {
    for (std::size_t i = 0; i < grads.size(); ++i) {
      cudaFree(parameters[i].weight.data);
      cudaFree(grads[i]);
    }
    cudaStreamDestroy(stream);
  }

  void copy(void* to, const void* from, std::size_t i) const {
    ok(cudaMemcpyAsync(to, from, 4 * host.weights[i].size(), cudaMemcpyDefault, stream));
    ok(cudaStreamSynchronize(stream));
  }

  void send_gradients() {
    for (std::size_t i = 0; i < parameters.size(); ++i) copy(grads[i], host.grads[i].data(), i);
  }

  void run(Optimizer& optimizer, int count, const std::function<void()>& step = {}) {
    for (int i = 0; i < count; ++i) {
      host.draw_gradients(cpu.steps);
      send_gradients();
      step ? step() : optimizer.step(execution);
      cpu.run(1);
    }
  }

  double distance_from_cpu() {
    copy(host.weights[0].data(), parameters[0].weight.data, 0);
    return relative_error(host.weights[0], cpu.model.weights[0], Model().weights[0]);
  }

  // Takes a step, and returns whether it threw a NonFiniteError with these words.
  bool step_throws(Optimizer& optimizer, const std::string& words) const {
    try {
      optimizer.step(execution);
    } catch (const NonFiniteError& error) {
      if (std::string(error.what()).find(words) == std::string::npos) throw;
      return true;
    }
    return false;
  }

  const Settings clipped{0.5};
  Training cpu{adamw(), {}, clipped};
  Model host;
  Device device;
  cudaStream_t stream = nullptr;
  Execution execution;
  std::vector<Trainable> parameters;
  std::vector<void*> grads;
};

void steps_converts_and_resumes_like_the_cpu(Gpu& gpu) {
  Optimizer optimizer(gpu.parameters, adamw(), {}, gpu.clipped);
  gpu.run(optimizer, 10);
  optimizer.set_storage(0, {32}, gpu.execution);
  gpu.cpu.optimizer.set_storage(0, {32});
  gpu.run(optimizer, 10);
  Optimizer resumed(gpu.parameters, adamw(), {32});
  load(resumed, saved(optimizer, gpu.execution), gpu.execution);
  REQUIRE(saved(resumed, gpu.execution) == saved(optimizer, gpu.execution));
  gpu.run(resumed, 10);
  REQUIRE(gpu.distance_from_cpu() < 0.01);
  REQUIRE(resumed.step_count(0, gpu.execution) == 30);
}

void offloaded_state_steps_and_moves_like_the_cpu(Gpu& gpu) {
  Storage offloaded;
  offloaded.offload_state = true;
  Optimizer optimizer(gpu.parameters, adamw(), offloaded, gpu.clipped);
  gpu.run(optimizer, 10);
  const std::string before = saved(optimizer, gpu.execution);
  optimizer.set_storage(0, {}, gpu.execution);
  REQUIRE(saved(optimizer, gpu.execution) == before);
  gpu.run(optimizer, 10);
  optimizer.set_storage(0, offloaded, gpu.execution);
  gpu.run(optimizer, 10);
  REQUIRE(gpu.distance_from_cpu() < 0.01);
}

void a_step_is_captured_in_a_graph_that_survives_a_load(Gpu& gpu) {
  Optimizer optimizer(gpu.parameters, adamw(), {}, gpu.clipped);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  ok(cudaSetDevice(gpu.device.index));
  gpu.run(optimizer, 1);
  ok(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeGlobal));
  optimizer.step(gpu.execution);
  ok(cudaStreamEndCapture(gpu.stream, &graph));
  ok(cudaGraphInstantiateWithFlags(&runnable, graph, 0));
  load(optimizer, saved(optimizer, gpu.execution), gpu.execution);
  gpu.run(optimizer, 9, [&] { ok(cudaGraphLaunch(runnable, gpu.stream)); });
  REQUIRE(gpu.distance_from_cpu() < 0.01);
  REQUIRE(optimizer.step_count(0, gpu.execution) == 10);
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
}

void prodigy_finds_the_same_distance_as_the_cpu(Gpu& gpu) {
  Optimizer optimizer(gpu.parameters, ProdigyOptions{});
  gpu.run(optimizer, 10);
  Training expected(ProdigyOptions{});
  expected.run(10);
  REQUIRE(std::abs(optimizer.distance(gpu.execution).d / expected.optimizer.distance().d - 1) < 0.01);
}

void follows_the_non_finite_policies(Gpu& gpu) {
  Optimizer optimizer(gpu.parameters, adamw(), {}, {kNoLimit, NonFinite::kThrow});
  gpu.host.grads[1][2] = NAN;
  gpu.send_gradients();
  REQUIRE(gpu.step_throws(optimizer, "in parameter 1"));
  optimizer.set_settings({kNoLimit, NonFinite::kSkipStep, 3});
  optimizer.step(gpu.execution);
  optimizer.step(gpu.execution);
  REQUIRE(gpu.step_throws(optimizer, "3 steps in a row"));
  REQUIRE(optimizer.health(gpu.execution)[0].skipped_steps == 3);
}

bool passes(const char* name, void (*test)(Gpu&), int gpu_count) {
  try {
    Gpu gpu(gpu_count);
    test(gpu);
    ok(cudaStreamSynchronize(gpu.stream));
  } catch (const std::exception& error) {
    std::cout << "FAILED: " << name << ": " << error.what() << '\n' << std::flush;
    return false;
  }
  std::cout << "ok: " << name << '\n' << std::flush;
  return true;
}

int run_all() {
  constexpr int kSkipped = 77;
  int gpu_count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&gpu_count); status != cudaSuccess || gpu_count == 0) {
    std::cout << "there is no GPU: " << cudaGetErrorString(status) << '\n';
    return kSkipped;
  }
  // The graph comes last, as a capture that fails can leave the runtime unusable.
  const std::vector<std::pair<const char*, void (*)(Gpu&)>> tests = {
      {"steps, converts and resumes like the CPU", steps_converts_and_resumes_like_the_cpu},
      {"offloaded state steps and moves like the CPU", offloaded_state_steps_and_moves_like_the_cpu},
      {"Prodigy finds the same distance as the CPU", prodigy_finds_the_same_distance_as_the_cpu},
      {"follows the non-finite policies", follows_the_non_finite_policies},
      {"a step is captured in a graph that survives a load", a_step_is_captured_in_a_graph_that_survives_a_load}};
  std::size_t passed = 0;
  for (const auto& [name, test] : tests) passed += passes(name, test, gpu_count) ? 1 : 0;
  std::cout << passed << " of " << tests.size() << " passed\n";
  return passed == tests.size() ? 0 : 1;
}

}  // namespace
}  // namespace leanstep::test

int main() { return leanstep::test::run_all(); }

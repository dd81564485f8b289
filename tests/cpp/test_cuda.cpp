// The owning optimizer on a GPU, against itself on the CPU. These skip without a device.
#include <cuda_runtime_api.h>

#include "checks.h"

namespace leanstep::test {
namespace {

void ok(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Uses the last GPU while the first is current, and a stream that does not wait for the default one.
struct Cuda : testing::Test {
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "there is no GPU";
    device = Device::cuda(count - 1);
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

  void TearDown() override {
    for (std::size_t i = 0; i < grads.size(); ++i) {
      cudaFree(parameters[i].weight.data);
      cudaFree(grads[i]);
    }
    if (stream != nullptr) cudaStreamDestroy(stream);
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

  const Settings clipped{0.5};
  Training cpu{adamw(), {}, clipped};
  Model host;
  Device device;
  cudaStream_t stream = nullptr;
  Execution execution;
  std::vector<Trainable> parameters;
  std::vector<void*> grads;
};

TEST_F(Cuda, StepsConvertsAndResumesLikeTheCpu) {
  Optimizer optimizer(parameters, adamw(), {}, clipped);
  run(optimizer, 10);
  optimizer.set_storage(0, {32}, execution);
  cpu.optimizer.set_storage(0, {32});
  run(optimizer, 10);
  Optimizer resumed(parameters, adamw(), {32});
  load(resumed, saved(optimizer, execution), execution);
  EXPECT_TRUE(saved(resumed, execution) == saved(optimizer, execution));
  run(resumed, 10);
  EXPECT_LT(distance_from_cpu(), 0.01);
  EXPECT_EQ(resumed.step_count(0, execution), 30);
}

TEST_F(Cuda, AStepIsCapturedInAGraphThatSurvivesALoad) {
  Optimizer optimizer(parameters, adamw(), {}, clipped);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  ok(cudaSetDevice(device.index));
  run(optimizer, 1);
  ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  optimizer.step(execution);
  ok(cudaStreamEndCapture(stream, &graph));
  ok(cudaGraphInstantiateWithFlags(&runnable, graph, 0));
  load(optimizer, saved(optimizer, execution), execution);
  run(optimizer, 9, [&] { ok(cudaGraphLaunch(runnable, stream)); });
  EXPECT_LT(distance_from_cpu(), 0.01);
  EXPECT_EQ(optimizer.step_count(0, execution), 10);
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
}

TEST_F(Cuda, FollowsTheNonFinitePolicies) {
  Optimizer optimizer(parameters, adamw(), {}, {kNoLimit, NonFinite::kThrow});
  host.grads[1][2] = NAN;
  send_gradients();
  EXPECT_ERROR(NonFiniteError, "in parameter 1", optimizer.step(execution));
  optimizer.set_settings({kNoLimit, NonFinite::kSkipStep, 3});
  optimizer.step(execution);
  optimizer.step(execution);
  EXPECT_ERROR(NonFiniteError, "3 steps in a row", optimizer.step(execution));
  EXPECT_EQ(optimizer.health(execution)[0].skipped_steps, 3);
}

}  // namespace
}  // namespace leanstep::test

// A small optimizer with every kind of state tensor. data/version1.state is its file after three steps, so this must
// not change.
#pragma once

#include "model.h"

namespace leanstep::test {

struct Sample {
  explicit Sample(int state_bits = 8, int master_bits = 24) : optimizer(groups({state_bits, 16, master_bits})) {}

  void step(std::uint64_t number) {
    full.draw_gradients(number);
    half.draw_gradients(number);
    optimizer.step({nullptr, 1});
  }

  Model full{{{2, 130}, {3}, {0}, {4, 5}, {2, 3, 4}}};
  Model half{{{3, 7}}, DType::kBFloat16};
  Optimizer optimizer;

 private:
  std::vector<Group> groups(const Storage& storage) {
    std::vector<Trainable> all = full.parameters();
    all[0].name = "embedding";
    all[4].weight.strides = {12, 1, 3};
    all[4].grad = Tensor{full.grads[4].data(), DType::kFloat32, full.shapes[4], Device::cpu(), all[4].weight.strides};
    return {{{all[0], all[1], all[2]}, adamw(), storage},
            {{all[3]}, options_of(AdafactorOptions{}, {{"beta1", 0.9}}), storage},
            {{all[4]}, AdemamixOptions{}, storage},
            {half.parameters(), options_of(AdamOptions{}, {{"amsgrad", 1}}), storage}};
  }
};

}  // namespace leanstep::test

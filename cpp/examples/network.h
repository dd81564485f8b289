// A multilayer perceptron with hand-written backpropagation. It knows nothing of leanstep.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <random>
#include <vector>

using Vector = std::vector<float>;

inline float uniform(std::mt19937& random) { return static_cast<float>(random()) * 0x1p-31F - 1; }  // from -1 to 1

struct Layer {
  Layer(std::size_t inputs, std::size_t outputs, std::mt19937& random)
      : columns(inputs), weight(outputs * inputs), weight_grad(weight.size()), bias(outputs), bias_grad(outputs) {
    for (float& value : weight) value = uniform(random) * std::sqrt(6 / static_cast<float>(inputs));
  }

  Vector forward(const Vector& input) const {
    Vector output = bias;
    for (std::size_t row = 0; row < output.size(); ++row) {
      for (std::size_t column = 0; column < columns; ++column)
        output[row] += weight[row * columns + column] * input[column];
    }
    return output;
  }

  // Adds to the layer's gradients, and returns the input's.
  Vector backward(const Vector& input, const Vector& output_grad) {
    Vector input_grad(columns);
    for (std::size_t row = 0; row < output_grad.size(); ++row) {
      bias_grad[row] += output_grad[row];
      for (std::size_t column = 0; column < columns; ++column) {
        weight_grad[row * columns + column] += output_grad[row] * input[column];
        input_grad[column] += output_grad[row] * weight[row * columns + column];
      }
    }
    return input_grad;
  }

  std::size_t columns;
  Vector weight, weight_grad, bias, bias_grad;
};

struct Example {
  Vector input;
  std::size_t label;
};

struct Network {
  explicit Network(const std::vector<std::size_t>& widths) {
    std::mt19937 random(1);
    for (std::size_t i = 1; i < widths.size(); ++i) layers.emplace_back(widths[i - 1], widths[i], random);
  }

  // Returns the batch's mean cross-entropy, and leaves its gradients in the layers.
  double backward(const std::vector<Example>& batch) {
    for (Layer& layer : layers) {
      std::fill(layer.weight_grad.begin(), layer.weight_grad.end(), 0.0F);
      std::fill(layer.bias_grad.begin(), layer.bias_grad.end(), 0.0F);
    }
    const float share = 1 / static_cast<float>(batch.size());
    double loss = 0;
    for (const Example& example : batch) loss += share * add_gradients(example, share);
    return loss;
  }

  std::vector<Layer> layers;

 private:
  float add_gradients(const Example& example, float share) {
    std::vector<Vector> inputs{example.input};
    for (std::size_t i = 0; i + 1 < layers.size(); ++i) {
      inputs.push_back(layers[i].forward(inputs[i]));
      for (float& value : inputs.back()) value = std::max(value, 0.0F);
    }
    Vector grad = layers.back().forward(inputs.back());
    const float largest = *std::max_element(grad.begin(), grad.end());
    float total = 0;
    for (const float logit : grad) total += std::exp(logit - largest);
    const float loss = std::log(total) + largest - grad[example.label];
    for (float& value : grad) value = share * std::exp(value - largest) / total;
    grad[example.label] -= share;

    for (std::size_t i = layers.size(); i-- > 0;) {
      grad = layers[i].backward(inputs[i], grad);
      for (std::size_t j = 0; j < grad.size(); ++j) grad[j] = inputs[i][j] > 0 ? grad[j] : 0;
    }
    return loss;
  }
};

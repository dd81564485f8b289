// Views of the caller's memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace leanstep {

enum class DType : std::uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat64,
  kInt8,
  kUInt8,
  kInt16,
  kInt32,
  kInt64,
  kOther,
};

// Bytes an element; 0 for kOther.
std::size_t size_of(DType dtype);
// The name that torch and NumPy use, such as "float32".
const char* name_of(DType dtype);

struct Device {
  enum class Type : std::uint8_t { kCpu, kCuda, kOther };

  Type type = Type::kCpu;
  int index = 0;

  static Device cpu() { return {}; }
  static Device cuda(int index = 0) { return {Type::kCuda, index}; }
  bool operator==(const Device& other) const { return type == other.type && index == other.index; }
  bool operator!=(const Device& other) const { return !(*this == other); }
};

// The sizes or strides of up to kMax dimensions.
class Dims {
 public:
  static constexpr int kMax = 8;

  Dims() = default;
  Dims(const std::int64_t* values, std::size_t count);
  Dims(std::initializer_list<std::int64_t> values) : Dims(values.begin(), values.size()) {}

  int size() const { return size_; }
  std::int64_t operator[](int i) const { return values_[static_cast<std::size_t>(i)]; }
  std::int64_t& operator[](int i) { return values_[static_cast<std::size_t>(i)]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }
  void push_back(std::int64_t value);
  // The number of elements of this shape. Throws InvalidArgument if a size is negative or the product is over 2^40.
  std::int64_t product() const;
  bool operator==(const Dims& other) const;
  bool operator!=(const Dims& other) const { return !(*this == other); }

 private:
  std::array<std::int64_t, kMax> values_{};
  int size_ = 0;
};

// A view that owns nothing.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape{};
  Device device{};
  Dims strides{};  // in elements; empty means row-major
};

// A number that is either given by value or read from memory each time a step runs. Reading it from the GPU needs no
// host sync, and lets a captured CUDA graph see a new value.
struct Scalar {
  Scalar(double number = 0) : value(number) {}  // NOLINT(google-explicit-constructor)
  // `tensor` holds one float32 or float64, on the CPU or on the device of the step.
  explicit Scalar(const Tensor& tensor);

  double value = 0;
  const void* address = nullptr;
  Device device;
  DType dtype = DType::kFloat64;
};

}  // namespace leanstep

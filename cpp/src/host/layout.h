// How one parameter's state is stored.
#pragma once

#include <array>
#include <optional>

#include "leanstep/state.h"
#include "rules/rule.h"

namespace leanstep {

// Rows of at least this length are cut into blocks one by one. Any other tensor counts as one long row.
inline constexpr std::int64_t kWideRow = 128;

struct Rows {
  std::int64_t count;
  std::int64_t length;
};
Rows block_rows(const Dims& shape);

// The places for 4-bit codes that each row of a tensor of this shape leaves unused.
uint32_t spare_nibbles(const Dims& shape);

// One state tensor.
struct Slot {
  enum class Role : std::uint8_t { kStep, kValues, kHeader, kRowMeans, kColumnMeans, kResidual };

  Role role = Role::kStep;
  int moment = 0;
  const char* name = "";
  const char* suffix = "";
  DType dtype = DType::kFloat32;
  Dims shape{};
  double fill = 0;

  bool follows_weight() const { return role == Role::kValues || role == Role::kResidual; }
};

class Layout {
 public:
  // Throws unless `weight` has a dtype, device and shape that can be stepped.
  Layout(const Needs& needs, const Storage& storage, const Tensor& weight, const std::optional<Shard>& shard);

  const Slot* begin() const { return slots_.data(); }
  const Slot* end() const { return slots_.data() + size_; }
  std::size_t size() const { return size_; }

  // The strides of `shape`, for anything that follows the weight's order in memory, given one such tensor.
  Dims strides_like(const Tensor& tensor, const Dims& shape) const;

  std::array<Format, 3> formats{};
  Rows rows{};
  Dims unsharded_shape;
  bool factored = false;
  int residual_bits = 0;

 private:
  void add_moment(int index, const MomentNeed& need, const Dims& shape);

  std::array<Slot, 8> slots_;
  std::size_t size_ = 0;
};

}  // namespace leanstep

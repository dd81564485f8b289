#include "host/layout.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "host/options.h"
#include "host/views.h"
#include "maps/ratio.h"
#include "maps/root.h"
#include "maps/signed.h"

namespace leanstep {
namespace {

struct FormatFacts {
  DType code;
  int header_words;
};

FormatFacts facts(Format format) {
  switch (format) {
    case Format::kSquare8: return {DType::kUInt8, RootGrid<std::uint8_t>::kHeaderWords};
    case Format::kSquare16: return {DType::kInt16, RootGrid<std::uint16_t>::kHeaderWords};  // torch has few uint16 ops
    case Format::kRatio8: return {DType::kInt8, RatioGrid<std::int8_t>::kHeaderWords};
    case Format::kSigned8: return {DType::kInt8, SignedGrid<std::int8_t>::kHeaderWords};
    case Format::kSigned16: return {DType::kInt16, SignedGrid<std::int16_t>::kHeaderWords};
    // A format is known by these two facts, so bytes of 4-bit codes have the other sign than their 8-bit siblings.
    case Format::kSquare4: return {DType::kInt8, RootGrid<UInt4>::kHeaderWords};
    case Format::kRatio4: return {DType::kUInt8, RatioGrid<Int4>::kHeaderWords};
    case Format::kSigned4: return {DType::kUInt8, LevelGrid::kHeaderWords};
    default: throw InvalidArgument("the format is not a quantized one");
  }
}

bool has_wide_rows(const Dims& shape) {
  std::int64_t length = 1;
  for (int i = 1; i < shape.size(); ++i) length *= shape[i];
  return length >= kWideRow;
}

Dims without(const Dims& shape, int dim) {
  Dims rest;
  for (int i = 0; i < shape.size(); ++i) {
    if (i != dim) rest.push_back(shape[i]);
  }
  return rest;
}

Dims unsharded(Dims shape, const std::optional<Shard>& shard) {
  if (!shard) return shape;
  if (shape.size() == 0 || shard->first_row < 0 || shard->total_rows < shape[0] ||
      shard->first_row > shard->total_rows - shape[0]) {
    throw InvalidArgument("the shape " + to_string(shape) + " at row " + std::to_string(shard->first_row) +
                          " does not fit a tensor of " + std::to_string(shard->total_rows) + " rows");
  }
  shape[0] = shard->total_rows;
  return shape;
}

}  // namespace

Rows block_rows(const Dims& shape) {
  const std::int64_t elements = shape.product();
  if (!has_wide_rows(shape)) return {1, elements};
  return {shape[0], without(shape, 0).product()};
}

DType code_dtype(Format format) { return facts(format).code; }

// The strides of the codes have to show the order of the dimensions in memory, so no dimension shrinks to 1.
Dims code_shape(Format format, const Dims& shape) {
  Dims codes = shape;
  if (!has_nibbles(format) || shape.size() == 0) return codes;
  const auto longest =
      static_cast<int>(std::max_element(shape.begin() + (has_wide_rows(shape) ? 1 : 0), shape.end()) - shape.begin());
  if (shape[longest] > 2) codes[longest] -= shape[longest] / 2;
  return codes;
}

uint32_t spare_nibbles(const Dims& shape) {
  const Dims codes = code_shape(Format::kSigned4, shape);
  const std::int64_t bytes = has_wide_rows(shape) ? without(codes, 0).product() : codes.product();
  const std::int64_t spare = 2 * bytes - block_rows(shape).length;
  if (spare > std::numeric_limits<uint32_t>::max()) {
    throw Unsupported("the rows of the shape " + to_string(shape) + " are too long for 4-bit codes. Use 8 bits");
  }
  return static_cast<uint32_t>(spare);
}

Dims header_shape(Format format, const Dims& shape) {
  const Rows rows = block_rows(shape);
  return {rows.count, divide_up(rows.length, kBlockSize), facts(format).header_words};
}

void validate(const Storage& storage) {
  if (storage.state_bits != 4 && storage.state_bits != 8 && storage.state_bits != 32) {
    throw InvalidArgument("state_bits is " + std::to_string(storage.state_bits) + ", but must be 4, 8 or 32");
  }
  if (storage.master_bits != 0 && storage.master_bits != 24 && storage.master_bits != 32) {
    throw InvalidArgument("master_bits is " + std::to_string(storage.master_bits) + ", but must be 24, 32 or unset");
  }
  if (storage.min_quantized_size < 0) {
    throw InvalidArgument("min_quantized_size is " + std::to_string(storage.min_quantized_size) +
                          ", but must be at least 0");
  }
}

void validate(const Options& options, const Storage& storage) {
  validate(options);
  validate(storage);
  if (storage.state_bits == 4 && !facts_of(options).needs.four_bits) {
    throw InvalidArgument("state_bits=4 is for Adam and AdamW without amsgrad, Lion and SGD. Use state_bits=8 here");
  }
}

Layout::Layout(const Needs& needs, const Storage& storage, const Tensor& weight, const std::optional<Shard>& shard) {
  if (weight.dtype != DType::kFloat32 && weight.dtype != DType::kBFloat16 && weight.dtype != DType::kFloat16) {
    throw Unsupported(std::string("the weight is ") + name_of(weight.dtype) +
                      ". Cast it to float32, bfloat16 or float16, or give it to another optimizer");
  }
  if (weight.strides.size() != 0 && weight.strides.size() != weight.shape.size()) {
    throw InvalidArgument("the weight needs one stride for each dimension, or none");
  }
  const Dims& shape = weight.shape;
  const int dims = shape.size();
  const std::int64_t elements = shape.product();
  unsharded_shape = unsharded(shape, shard);
  factored = needs.factor_matrices && dims >= 2;
  if (factored &&
      std::max(unsharded_shape[dims - 1], unsharded_shape[dims - 2]) > std::numeric_limits<int32_t>::max()) {
    throw Unsupported("a factored second moment needs fewer than 2^31 rows and columns. Reshape the weight");
  }
  // Shards split rows, so blocks that run across rows would differ with the number of ranks.
  const bool quantized = storage.state_bits != 32 && unsharded_shape.product() >= storage.min_quantized_size &&
                         (!shard || has_wide_rows(shape));
  // Only a ratio is safe beside a second moment as coarse as 4 bits.
  const bool four_bits = storage.state_bits == 4 && needs.first.quantized != Format::kSigned16;

  slots_[size_++] = {Slot::Role::kStep, 0, "step", "", DType::kInt64};
  const MomentNeed* const moments[] = {&needs.first, &needs.second, &needs.third};
  for (int i = 0; i < 3; ++i) {
    const MomentNeed& need = *moments[i];
    if (need.name == nullptr) continue;
    if (i == 1 && factored) {
      slots_[size_++] = {Slot::Role::kRowMeans, i, need.name, "_row", DType::kFloat32, without(shape, dims - 1)};
      slots_[size_++] = {Slot::Role::kColumnMeans, i, need.name, "_col", DType::kFloat32, without(shape, dims - 2)};
    } else {
      formats[i] = !quantized ? Format::kFloat32 : four_bits ? halved(need.quantized) : need.quantized;
      add_moment(i, need, shape);
    }
  }
  if (weight.dtype != DType::kFloat32 && storage.master_bits != 0) {
    residual_bits = storage.master_bits - 16;
    slots_[size_++] = {
        Slot::Role::kResidual, 0, "residual", "", residual_bits == 8 ? DType::kInt8 : DType::kInt16, shape};
  }
  const bool by_rows = factored || std::any_of(formats.begin(), formats.end(), is_quantized);
  rows = by_rows ? block_rows(shape) : Rows{1, elements};
}

void Layout::add_moment(int index, const MomentNeed& need, const Dims& shape) {
  const Format format = formats[index];
  if (!is_quantized(format)) {
    slots_[size_++] = {Slot::Role::kValues, index, need.name, "", DType::kFloat32, shape, need.initial};
    return;
  }
  // Only second moments start above zero. Code 1 is the grid's first word, whatever its spacing.
  const int32_t root = as_bits(narrow(std::sqrt(need.initial)));
  slots_[size_++] = {Slot::Role::kValues,  index, need.name, "", code_dtype(format), code_shape(format, shape),
                     root != 0 ? 1.0 : 0.0};
  slots_[size_++] = {Slot::Role::kHeader,      index, need.name, "_header", DType::kInt32, header_shape(format, shape),
                     static_cast<double>(root)};
}

Dims Layout::strides_like(const Tensor& tensor, const Dims& shape) const {
  return factored ? row_major_strides(shape) : packed_strides(tensor, shape);
}

std::vector<StateSpec> describe_state(const Options& options, const Storage& storage, const Tensor& weight,
                                      const std::optional<Shard>& shard) {
  validate(options, storage);
  const Layout layout(facts_of(options).needs, storage, weight, shard);
  std::vector<StateSpec> specs;
  for (const Slot& slot : layout) {
    const bool shared = slot.role == Slot::Role::kStep ||
                        (slot.role == Slot::Role::kColumnMeans && weight.shape.size() == 2) ||
                        (slot.role == Slot::Role::kHeader && !has_wide_rows(weight.shape));
    specs.push_back({std::string(slot.name) + slot.suffix, slot.dtype, slot.shape,
                     slot.follows_weight() ? layout.strides_like(weight, slot.shape) : row_major_strides(slot.shape),
                     slot.fill, !shared});
  }
  return specs;
}

}  // namespace leanstep

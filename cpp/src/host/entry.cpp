#include "host/entry.h"

#include <algorithm>
#include <numeric>

#include "host/dispatch.h"
#include "host/views.h"

namespace leanstep {
namespace {

constexpr const char* kStateRemedy =
    "If the parameter was replaced or moved, or its state edited, load the state again or clear it";

// Lists the tensor's dimensions from the innermost in `order` (packed strides) outwards.
Transfer transfer_for(const Tensor& tensor, const Dims& order) {
  const Dims strides = tensor.strides.size() == 0 ? row_major_strides(tensor.shape) : tensor.strides;
  std::vector<int> dims(static_cast<std::size_t>(order.size()));
  std::iota(dims.begin(), dims.end(), 0);
  std::sort(dims.begin(), dims.end(), [&](int a, int b) { return order[a] < order[b]; });
  Transfer transfer{};
  transfer.strided = tensor.data;
  for (const int dim : dims) {
    if (tensor.shape[dim] == 1) continue;
    const int last = transfer.dims - 1;
    if (last >= 0 && strides[dim] == transfer.sizes[last] * transfer.strides[last]) {
      transfer.sizes[last] *= tensor.shape[dim];
    } else {
      transfer.sizes[transfer.dims] = tensor.shape[dim];
      transfer.strides[transfer.dims++] = strides[dim];
    }
  }
  return transfer;
}

}  // namespace

Entry::Entry(const Needs& needs, const Storage& storage, const Parameter& parameter, Device device) {
  const Tensor& weight = parameter.weight;
  const Tensor& grad = parameter.grad;
  const Layout layout(needs, storage, weight, parameter.shard);
  require(weight, {"the weight"}, weight.dtype, weight.shape, device, "Use one Step for each device");
  require(grad, {"the gradient"}, weight.dtype, weight.shape, device, "Give it the weight's dtype, shape and device");

  cut_into_blocks(work, layout.rows);
  work.weight = weight.data;
  work.grad = grad.data;
  work.dtype = weight.dtype;
  work.residual_bits = static_cast<std::uint8_t>(layout.residual_bits);
  work.key = parameter.key;
  work.health = parameter.health;
  work.unsharded_elements = layout.unsharded_shape.product();
  if (parameter.shard && work.unsharded_elements != 0) {
    work.unsharded_start = parameter.shard->first_row * (work.unsharded_elements / parameter.shard->total_rows);
  }
  formats = layout.formats;
  if (has_nibbles(formats[0])) work.spare_nibbles = spare_nibbles(weight.shape);

  const Dims order = read_state(layout, parameter, device);
  if (layout.factored) find_matrices(layout, parameter);
  if (!lies_as(weight, order)) {
    if (may_overlap(weight)) {
      throw InvalidArgument("elements of the weight share memory (its strides are " + to_string(weight.strides) +
                            "). Give it memory of its own, with clone()");
    }
    weight_transfer = transfer_for(weight, order);
  }
  if (!lies_as(grad, order)) {
    grad_transfer = transfer_for(grad, order);
    dense_grad = is_dense(grad);
  }
}

// Returns the strides in which the state holds the weight's elements.
Dims Entry::read_state(const Layout& layout, const Parameter& parameter, Device device) {
  if (parameter.state.size() != layout.size()) {
    std::string names;
    for (const Slot& slot : layout) names += std::string(names.empty() ? "" : ", ") + slot.name + slot.suffix;
    throw InvalidArgument("the state has " + std::to_string(parameter.state.size()) + " tensors instead of " +
                          std::to_string(layout.size()) + " (" + names + "). " + kStateRemedy);
  }
  MomentBuffers* const moments[] = {&work.first, &work.second, &work.third};
  const Tensor* leader = nullptr;  // the first tensor that follows the weight's order
  const Tensor* tensor = parameter.state.data();
  for (const Slot& slot : layout) {
    const Label label{"the state ", slot.name, slot.suffix};
    require(*tensor, label, slot.dtype, slot.shape, device, kStateRemedy);
    if (slot.follows_weight() && leader == nullptr) leader = tensor;
    require_strides(*tensor, label, slot.follows_weight() ? layout.strides_like(*leader, slot.shape) : Dims{},
                    kStateRemedy);
    void* const data = tensor++->data;
    switch (slot.role) {
      case Slot::Role::kStep: work.step = static_cast<int64_t*>(data); break;
      case Slot::Role::kValues: moments[slot.moment]->values = data; break;
      case Slot::Role::kHeader: moments[slot.moment]->header = static_cast<int32_t*>(data); break;
      case Slot::Role::kRowMeans: work.matrices.row_means = static_cast<float*>(data); break;
      case Slot::Role::kColumnMeans: work.matrices.column_means = static_cast<float*>(data); break;
      case Slot::Role::kResidual: work.residual = data; break;
    }
  }
  return layout.strides_like(leader != nullptr ? *leader : parameter.weight, parameter.weight.shape);
}

void Entry::find_matrices(const Layout& layout, const Parameter& parameter) {
  if (work.unsharded_elements == 0) return;
  const Dims& shape = parameter.weight.shape;
  const int dims = shape.size();
  Matrices& m = work.matrices;
  m.count = Dims(shape.begin(), static_cast<std::size_t>(dims - 2)).product();
  m.rows = static_cast<int32_t>(shape[dims - 2]);
  m.columns = static_cast<int32_t>(shape[dims - 1]);
  m.unsharded_rows = layout.unsharded_shape[dims - 2];
  factored = true;
  tiled = dims == 2 || int64_t{m.rows} * m.columns > kBlockSize;
  shares_columns = dims == 2 && parameter.shard;
}

}  // namespace leanstep

// One parameter, checked and translated for the kernels.
#pragma once

#include <array>
#include <optional>

#include "host/layout.h"
#include "kernels/work.h"

namespace leanstep {

struct Entry {
  // Throws unless every tensor is safe to hand to a kernel on `device`.
  Entry(const Needs& needs, const Storage& storage, const Parameter& parameter, Device device);

  bool is_half() const { return work.dtype != DType::kFloat32; }
  bool is_staged() const { return weight_transfer || grad_transfer; }
  std::size_t bytes() const { return static_cast<std::size_t>(work.elements) * size_of(work.dtype); }

  Work work{};  // without its pointers into the workspace
  std::array<Format, 3> formats{};
  bool factored = false;
  bool tiled = false;           // factored, with matrices large enough to be summed in tiles
  bool shares_columns = false;  // a sharded matrix, whose column sums are exchanged
  bool dense_grad = true;       // a scan can read it where it is
  // A weight or gradient that does not lie as the state does is stepped in a packed copy.
  std::optional<Transfer> weight_transfer;
  std::optional<Transfer> grad_transfer;

 private:
  Dims read_state(const Layout& layout, const Parameter& parameter, Device device);
  void find_matrices(const Layout& layout, const Parameter& parameter);
};

}  // namespace leanstep

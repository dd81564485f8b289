// Two more kernels for factored moments, which run only where shards split the rows of a matrix between them.
//
// Such a shard has a part of each row's sum, and only some of the column means that make up the grand mean. Both are
// added up over the shards in one exchange, which comes between these two kernels.
#pragma once

#include "kernels/factors.h"

namespace leanstep {

// A unit is one matrix. It adds up this shard's column means, from the spans that FactorColumnSums has left.
struct FactorTotals {
  static constexpr KernelKey kKey{KernelKey::Kind::kFactorTotals};
  static constexpr int kRun = 4;
  using Args = FactorArgs;

  template <class Team>
  static LEANSTEP_INLINE void run(Team& team, const Args& tensor, int64_t unit) {
    if (tensor.record->skip) return;
    const double sum = add_column_means(team, tensor.matrices, unit);
    if (team.rank() == 0) tensor.split_rows.totals[unit] = sum;
  }
};

// A unit is kEntries row means, which take in the sums that the shards have exchanged.
struct FactorRows {
  static constexpr KernelKey kKey{KernelKey::Kind::kFactorRows};
  static constexpr int kRun = 4;
  using Args = FactorArgs;
  static constexpr int kEntries = 256;

  template <class Team>
  static LEANSTEP_INLINE void run(Team& team, const Args& tensor, int64_t unit) {
    if (tensor.record->skip) return;
    const Squarer square(tensor);
    const Matrices m = tensor.matrices;
    const int64_t end = min((unit + 1) * kEntries, m.count * m.rows);
    for (int64_t row = unit * kEntries + team.rank(); row < end; row += Team::kSize) {
      square.advance(m.row_means[row], tensor.split_rows.sums[row], tensor.split_rows.unsharded_columns);
    }
  }
};

}  // namespace leanstep

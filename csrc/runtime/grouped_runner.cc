#include "runtime/grouped_runner.h"

#include "core/grouped_product.h"

namespace ortweld {

void GroupedRunner::run(const passes::GroupedDot& dot, int64_t positions,
                        std::span<const Tensor> inputs, void* result) {
  const Tensor& rows = inputs[0];
  const Tensor& matrices = inputs[1];
  const Tensor& groups = inputs[2];
  const int64_t depth = matrices.shape[dot.is_transposed ? 2 : 1];
  const int64_t columns = matrices.shape[dot.is_transposed ? 1 : 2];
  if (positions == 0 || columns == 0) return;
  if (depth == 0) {
    const Layout everywhere{{positions * columns}, {{0}}};
    return device_.copy(context_, dot.result_type, device_.zeros(), everywhere, result);
  }
  const int64_t length = groups.shape.count();
  const auto [grouping, is_new] =
      groupings_.try_emplace({groups.data, length, positions, matrices.shape[0]});
  GroupedProduct product{.count = positions,
                         .depth = depth,
                         .columns = columns,
                         .output = result,
                         .output_type = dot.result_type,
                         .rows = rows.data,
                         .row_type = rows.type,
                         .row_count = rows.shape.count() / depth,
                         .matrices = matrices.data,
                         .matrix_type = matrices.type,
                         .is_transposed = dot.is_transposed,
                         .matrix_count = matrices.shape[0],
                         .groups = {groups.data, groups.type == DType::i64},
                         .group_repeats = positions / length,
                         .checks_groups = policy_.check && is_new,
                         .grouping = &grouping->second};
  if (inputs.size() > 3) {
    const Tensor& sources = inputs[3];
    product.sources = {sources.data, sources.type == DType::i64};
    product.row_repeats = positions / sources.shape.count();
    product.checks_sources = policy_.check;
  } else {
    product.row_repeats = positions / product.row_count;
  }
  device_.multiply_groups(context_, product);
}

}  // namespace ortweld

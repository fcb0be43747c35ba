#include "cpu/small_products.h"

#include <algorithm>
#include <utility>

namespace ortweld::cpu {
namespace {

using TermKind = MatrixTerm::Kind;

bool stack(Placement& place, int64_t rows) {
  const int64_t stride = place.batch.empty() ? 0 : place.batch[0].stride;
  if (place.batch.size() > 1 || (rows > 1 && stride != rows * place.row_stride)) return false;
  place.row_stride = stride / rows;
  place.batch.clear();
  return true;
}

bool stack(MatrixTerm& term, int64_t batches) {
  const int64_t rows = std::exchange(term.rows, term.rows * batches);
  if (term.kind == TermKind::memory) return stack(term.place, rows);
  if (term.kind == TermKind::product)
    return term.rows_per_matrix > 0 && stack(term.operands[0], batches);
  const auto stacks = [&](MatrixTerm& operand) { return stack(operand, batches); };
  return std::ranges::all_of(term.operands, stacks);
}

}  // namespace

bool is_small(const MatrixTerm& product) {
  // The right factor then stays in L1.
  constexpr int64_t kMaxRightElements = 4 << 10;
  // Below this, setting up a tile takes longer than computing it.
  constexpr int64_t kMaxMultiplications = 24 << 10;
  constexpr int64_t kVector = 16;
  const MatrixTerm& right = product.operands[1];
  const int64_t depth = right.rows, columns = right.columns;
  if (right.kind == TermKind::windows || right.kind == TermKind::strips) return false;
  if (depth > kMaxRightElements / columns) return false;
  // Packing would pad these to several times their size.
  if (depth <= kVector / 2 || greater(depth, columns) <= kVector) return true;
  return product.rows <= kMaxMultiplications / (depth * greater(columns, kVector));
}

bool mark_small_products(MatrixTerm& term) {
  bool has_any = term.kind == TermKind::product && is_small(term);
  if (has_any) term.rows_per_matrix = term.rows;
  for (MatrixTerm& operand : term.operands) has_any |= mark_small_products(operand);
  return has_any;
}

bool stack_batches(MatrixTerm& term, Placement& target, int64_t batches) {
  MatrixTerm stacked = term;
  if (!stack(stacked, batches) || !stack(target, term.rows)) return false;
  term = std::move(stacked);
  return true;
}

}  // namespace ortweld::cpu

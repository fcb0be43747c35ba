#include "cpu/term_planner.h"

#include <algorithm>
#include <utility>

#include "cpu/interpreter/flat_schedule.h"

namespace ortweld::cpu {
namespace {

using TermKind = MatrixTerm::Kind;

constexpr int64_t kMaxKeptElements = 4 << 20;
constexpr int64_t kShallowDepth = 128;
// Rows of weights that are this long are streamed for as many rows as transposed ones are.
constexpr int64_t kLongRow = 512;

}  // namespace

int64_t TermPlanner::reserve(int64_t count, int64_t size) {
  require(count < (int64_t(1) << 46) / size, "a tile is too large");
  return std::exchange(bytes, bytes + round_up(count * size, 64));
}

const Microkernel* TermPlanner::microkernel_of(const MatrixTerm& product) const {
  const MatrixTerm& right = product.operands[1];
  const bool has_lines = right.kind != TermKind::memory || right.place.row_stride == 1 ||
                         right.place.column_stride == 1;
  const Microkernel& microkernel = choice_.for_type(product.arithmetic);
  const bool has_long_lines = right.place.row_stride == 1 || right.columns >= kLongRow;
  const bool is_dotted = right.kind == TermKind::strips || (is_stored(right) && has_long_lines);
  const int few_rows = is_dotted ? microkernel.dotted_rows : kStreamedRows;
  return product.operands[0].rows <= few_rows && has_lines ? nullptr : &microkernel;
}

bool TermPlanner::widens(const MatrixTerm& product) const {
  return microkernel_of(product) == &simd().matmul.in_float32;
}

// The bf16 instructions could not multiply the planes, which are float32.
bool TermPlanner::takes_winograd(const MatrixTerm& product) const {
  return widens(product) && Winograd::suits(product);
}

TermPlan TermPlanner::plan(const MatrixTerm& term, int64_t rows, int64_t columns) {
  TermPlan result{&term};
  if (term.operands.empty()) result.varies_with = &term.place;
  if (is_stored(term)) return result;
  result.memo = std::exchange(memos, memos + 2);
  if (term.kind == TermKind::product) {
    if (term.rows_per_matrix) {
      plan_small_product(result, rows, columns);
    } else {
      plan_product(result, rows, columns);
    }
    return result;
  }
  if (term.kind == TermKind::softmax) columns = term.columns;
  work += 4 * rows * columns;
  std::vector<bool> is_scalar;
  result.operands.reserve(term.operands.size());
  for (const MatrixTerm& operand : term.operands) {
    result.operands.push_back(plan(operand, rows, lesser(columns, operand.columns)));
    is_scalar.push_back(operand.is_scalar());
  }
  if (std::ranges::count(is_scalar, false) == 1) {
    const auto varying = std::ranges::find(is_scalar, false) - is_scalar.begin();
    result.varies_with = result.operands[varying].varies_with;
  }
  if (term.kind == TermKind::program) result.code = &bytecode_of(*term.program, is_scalar);
  const bool in_place = term.kind == TermKind::softmax && result.operands[0].code;
  result.buffer =
      in_place ? result.operands[0].buffer : reserve(rows * columns, size_of(term.type));
  return result;
}

void TermPlanner::plan_product(TermPlan& product, int64_t rows, int64_t columns) {
  const MatrixTerm &term = *product.term, &right = term.operands[1];
  const int64_t depth = right.rows;
  if (is_flipped(term)) std::swap(rows, columns);
  if (right.kind == TermKind::strips)
    columns = lesser(round_up(columns, kStripUnit) + kStripUnit, right.columns);
  product.microkernel = microkernel_of(term);
  product.operands.reserve(2);
  product.operands.push_back(plan(term.operands[0], rows, depth));
  if (product.microkernel) {
    plan_packing(product, rows, columns);
  } else {
    product.operands.push_back(plan(right, depth, columns));
    product.left = reserve(rows * depth, sizeof(float));
    product.buffer = reserve(rows * columns, sizeof(float));
  }
  if (takes_winograd(term)) {
    product.winograd.emplace(term, rows, columns);
    product.planes = reserve(product.winograd->memory(), sizeof(float));
  }
  product.operands[1].is_right_factor = true;
  work += lesser<int64_t>(depth * columns, 1 << 30) * (2 + lesser<int64_t>(rows, 1 << 10) / 8);
}

// Each factor has room for a second copy.
void TermPlanner::plan_small_product(TermPlan& product, int64_t rows, int64_t columns) {
  const MatrixTerm &left = product.term->operands[0], &right = product.term->operands[1];
  const int64_t depth = right.rows;
  product.operands.reserve(2);
  product.operands.push_back(plan(left, rows, depth));
  product.operands.push_back(plan(right, depth, columns));
  product.operands[1].is_right_factor = true;
  product.left = reserve(2 * rows * depth, sizeof(float));
  product.right = reserve(2 * depth * columns, sizeof(float));
  product.buffer = reserve(rows * columns, sizeof(float));
  work += rows * (depth + 16) * (columns + 16) / 8;
}

void TermPlanner::plan_packing(TermPlan& product, int64_t rows, int64_t columns) {
  const Microkernel& microkernel = *product.microkernel;
  const MatrixTerm &left = product.term->operands[0], &right = product.term->operands[1];
  const int64_t depth = right.rows;

  int64_t deepest =
      right.kind == TermKind::strips ? microkernel.strip_depth : microkernel.max_depth;
  if (right.kind == TermKind::memory && right.place.column_stride == 1 && left.rows <= kShallowRows)
    deepest = kShallowDepth;
  const int64_t step = round_up(ceil_div(depth, ceil_div(depth, deepest)), microkernel.depth_unit);
  product.depth_step = step;
  product.left_row_bytes = microkernel.left_row_bytes * ceil_div(step, microkernel.max_depth);
  product.operands.push_back(plan(right, lesser(depth, step), lesser(columns, kPanelColumns)));

  const bool serves_all_batches = left.kind == TermKind::memory && left.place.batch.empty();
  product.keeps_left = columns < right.columns || (batches_ > 1 && serves_all_batches);
  const bool is_packed = right.kind != TermKind::windows && right.kind != TermKind::strips;
  product.keeps_right = columns == right.columns && is_packed &&
                        depth * columns <= kMaxKeptElements && (rows < left.rows || batches_ > 1);
  const int64_t blocks = ceil_div(depth, step);
  rows = round_up(rows, microkernel.row_unit);
  columns = round_up(columns, microkernel.column_unit);
  product.left = reserve((product.keeps_left ? blocks : 1) * rows, product.left_row_bytes);
  const int64_t packed_columns = product.keeps_right ? blocks * columns : microkernel.column_unit;
  product.right = reserve(packed_columns * step, microkernel.element_bytes);
  product.buffer = reserve(rows * columns, sizeof(float));
}

}  // namespace ortweld::cpu

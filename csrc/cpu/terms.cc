#include "cpu/terms.h"

#include <algorithm>
#include <atomic>

#include "cpu/term_machine.h"

namespace ortweld::cpu {
namespace {

using TermKind = MatrixTerm::Kind;

// Each of these keeps a tile's buffers in L2.
constexpr int64_t kMaxRows = 256, kLeftElements = 1 << 20, kSmallMatrix = 64 << 10;
constexpr int64_t kScoreElements = 32 << 10, kTileElements = 8 << 10;
constexpr int64_t kWorkPerTask = 50'000;
// A smaller one is in cache, and too shallow to be cut into enough tasks by its rows.
constexpr int64_t kLargeMatrix = 1 << 20;

struct Tile {
  int64_t rows, columns;
};

const MatrixTerm* find(const MatrixTerm& term, TermKind kind) {
  if (term.kind == kind) return &term;
  for (const MatrixTerm& operand : term.operands) {
    if (const MatrixTerm* found = find(operand, kind)) return found;
  }
  return nullptr;
}

// The longest row that a tile needs whole, however few its columns are.
int64_t whole_row(const MatrixTerm& term) {
  int64_t longest = term.kind == TermKind::softmax ? term.columns : 0;
  if (term.kind == TermKind::product && find(term.operands[0], TermKind::product)) {
    longest = term.operands[0].columns;
  }
  for (const MatrixTerm& operand : term.operands) longest = greater(longest, whole_row(operand));
  return longest;
}

// The largest of equal parts with about `most` rows.
int64_t even_rows(int64_t rows, int64_t most, int64_t unit) {
  const int64_t parts = ceil_div(rows, std::clamp(most, unit, kMaxRows));
  return lesser(rows, ceil_div(rows, parts * unit) * unit);
}

Tile choose_tile(const MatrixTerm& term, const TermPlanner& planner) {
  const MatrixTerm* product = find(term, TermKind::product);
  const Microkernel* microkernel = product ? planner.microkernel_of(*product) : nullptr;
  const int64_t unit = microkernel ? microkernel->row_unit : product ? term.rows : 1;
  if (const int64_t row = whole_row(term)) {
    return {even_rows(term.rows, kScoreElements / greater(row, term.columns), unit), term.columns};
  }
  if (product == nullptr) {
    const int64_t columns = lesser(term.columns, kTileElements);
    return {lesser(term.rows, kTileElements / columns), columns};
  }
  const MatrixTerm& right = product->operands[1];
  if (microkernel == nullptr) {
    const int64_t panels = ceil_div(weights_per_task(term.rows), right.rows * kPanelColumns);
    return {term.rows, lesser(term.columns, panels * kPanelColumns)};
  }
  const bool is_small =
      right.kind != TermKind::windows && right.rows * term.columns <= kSmallMatrix;
  if (is_small && term.rows > kMaxRows) {
    return {even_rows(term.rows, 2 * kTileElements / term.columns, unit), term.columns};
  }
  return {even_rows(term.rows, kLeftElements / right.rows, unit),
          lesser(term.columns, kPanelColumns)};
}

// Memory delivers whole rows of weights fastest, so a few rows' product is not cut into columns.
void stream_weights(Context& context, MatrixTerm& term, const TermPlanner& planner) {
  for (MatrixTerm& operand : term.operands) stream_weights(context, operand, planner);
  if (term.kind != TermKind::product || planner.microkernel_of(term)) return;
  Block factors[2];
  for (int k : {0, 1}) {
    const MatrixTerm& factor = term.operands[k];
    const Placement& place = factor.place;
    if (factor.kind != TermKind::memory || place.column_stride != 1) return;
    factors[k] = {place.data, factor.type, factor.rows, factor.columns, place.row_stride, 1};
  }
  const int64_t least = term.rows > kMemoryBoundRows ? kLargeMatrix : weights_per_task(term.rows);
  if (term.columns < kPanelColumns || factors[1].rows * term.columns < least) return;
  float* out = context.scratch_array<float>(term.rows * term.columns);
  stream(context, factors[0], factors[1], out);
  term.kind = TermKind::memory;
  term.operands.clear();
  term.place = {reinterpret_cast<char*>(out), {}, term.columns, 1};
}

void store(const Block& block, char* to, const Placement& target) {
  if (target.column_stride == 1) return simd().blocks.copy(block, to, target.row_stride);
  if (target.row_stride == 1) return simd().blocks.copy(block.flipped(), to, target.column_stride);
  for (int64_t row = 0; row < block.rows; ++row) {
    simd().blocks.copy(block.part({row, row + 1}, {0, block.columns}).flipped(),
                       to + row * target.row_stride * size_of(block.type), target.column_stride);
  }
}

}  // namespace

void compute(Context& context, MatrixTerm term, int64_t batches, const Placement& target,
             Bf16Choice choice) {
  static std::atomic<uint64_t> runs;
  const uint64_t run = ++runs;
  TermPlanner planner(batches, choice);
  if (batches == 1) stream_weights(context, term, planner);
  const Tile tile = choose_tile(term, planner);
  const TermPlan plan = planner.plan(term, tile.rows, tile.columns);
  const int64_t down = ceil_div(term.rows, tile.rows),
                across = ceil_div(term.columns, tile.columns);
  // A thread takes neighbouring tiles, which should share their left factor. A convolution's is the
  // same for all batches.
  const bool batches_are_inner = find(term, TermKind::windows) != nullptr;
  const int64_t grain = ceil_div(kWorkPerTask, planner.work + 2000);
  parallel_ranges(context, batches * down * across, grain, [&](Range tiles) {
    TermMachine machine(planner, run);
    for (int64_t k = tiles.begin; k < tiles.end; ++k) {
      const int64_t band = k / across, column = k % across * tile.columns;
      const int64_t batch = batches_are_inner ? band % batches : band / down;
      const int64_t row = (batches_are_inner ? band / batches : band % down) * tile.rows;
      const Block block = machine.block(plan, batch, {row, lesser(term.rows, row + tile.rows)},
                                        {column, lesser(term.columns, column + tile.columns)});
      const int64_t first =
          target.offset_of(batch) + row * target.row_stride + column * target.column_stride;
      store(block, target.data + first * size_of(term.type), target);
    }
  });
}

}  // namespace ortweld::cpu

#include "cpu/terms.h"

#include <algorithm>
#include <atomic>

#include "cpu/lone_products.h"
#include "cpu/small_products.h"
#include "cpu/term_machine.h"
#include "cpu/windows.h"

namespace ortweld::cpu {
namespace {

using TermKind = MatrixTerm::Kind;

// These keep a tile's buffers in L2.
constexpr int64_t kMaxRows = 256;
constexpr int64_t kMaxColumns = 128;
constexpr int64_t kMaxShallowColumns = 512;
constexpr int64_t kLeftElements = 1 << 20;
constexpr int64_t kSmallMatrix = 64 << 10;
constexpr int64_t kScoreElements = 32 << 10;
constexpr int64_t kTileElements = 8 << 10;
// This keeps them in L1.
constexpr int64_t kSmallTileElements = 4 << 10;

// With so few columns, a packed row is used only once or twice, and should not leave L1.
constexpr int64_t kThinColumns = 32;
constexpr int64_t kThinTileRows = 48;
// A thread that is slowed down can then be helped out.
constexpr int64_t kTilesPerThread = 2;
// Beyond this many rows, transposing the weights costs less than transposing the result.
constexpr int64_t kMaxFlippedRows = 128;
// The shortest sums that make light of adding up the lanes of `dots`.
constexpr int64_t kLongDepth = 512;
constexpr int64_t kWorkPerTask = 50'000;
// A smaller one is in cache, and too shallow to be cut into enough tasks by its rows.
constexpr int64_t kLargeMatrix = 1 << 20;

// ONNX Runtime does not say how many threads it has. This is the most that a term has been seen to
// get. It shapes the tiles, on which no result depends.
std::atomic<int64_t> most_threads = 1;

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

// Wide tiles read long runs of weights and write long runs of results. Each thread should get the
// same number of them.
int64_t even_columns(int64_t rows, int64_t columns, int64_t bands) {
  const int64_t most = rows <= kShallowRows ? kMaxShallowColumns : kMaxColumns;
  const int64_t threads = most_threads;
  const int64_t least =
      greater(bands * ceil_div(columns, most), threads > 1 ? kTilesPerThread * threads : 1);
  const int64_t across = ceil_div(round_up(least, threads), bands);
  return lesser(columns, greater(kPanelColumns, round_up(ceil_div(columns, across), 32)));
}

// In the terms of the product's operands.
Tile tile_of_product(const MatrixTerm& product, int64_t batches, const Microkernel* microkernel) {
  const MatrixTerm& right = product.operands[1];
  const int64_t rows = product.operands[0].rows;
  if (microkernel == nullptr) {
    if (right.kind == TermKind::strips || (rows > kStreamedRows && right.place.row_stride != 1))
      return {rows, even_columns(rows, right.columns, batches)};
    const int64_t panels = ceil_div(weights_per_task(rows), right.rows * kPanelColumns);
    return {rows, lesser(right.columns, panels * kPanelColumns)};
  }
  const int64_t unit = microkernel->row_unit;
  const bool is_thin = right.columns <= kThinColumns && right.rows >= kPanelColumns &&
                       right.kind == TermKind::memory;
  if (is_thin || is_flipped(product))
    return {lesser(rows, round_up(kThinTileRows, unit)), right.columns};
  const bool is_small =
      right.kind != TermKind::windows && right.rows * right.columns <= kSmallMatrix;
  if (is_small && rows > kMaxRows) {
    return {even_rows(rows, 2 * kTileElements / right.columns, unit), right.columns};
  }
  const int64_t most = right.kind == TermKind::strips ? microkernel->strip_rows : kMaxRows;
  const int64_t band = even_rows(rows, lesser(most, kLeftElements / right.rows), unit);
  if (!is_stored(right)) return {band, lesser(right.columns, kPanelColumns)};
  return {band, even_columns(rows, right.columns, batches * ceil_div(rows, band))};
}

// Each band of filters spreads the image again, so there are only as many as the threads need.
Tile tile_of_winograd(const MatrixTerm& product, int64_t batches, const Microkernel& microkernel) {
  const int64_t columns = Winograd::best_columns(product);
  const int64_t patches = batches * ceil_div(product.columns, columns);
  const int64_t bands = ceil_div(most_threads.load(), patches);
  const int64_t most = greater(ceil_div(product.rows, bands), kThinTileRows);
  return {even_rows(product.rows, most, microkernel.row_unit), columns};
}

Tile tile_of_small_product(const MatrixTerm& product) {
  const int64_t longest = greater(product.columns, product.operands[1].rows);
  const int64_t height = product.rows_per_matrix;
  const int64_t most = greater<int64_t>(kSmallTileElements / longest, kProductRows);
  const int64_t unit = height <= most ? height : kProductRows;
  return {lesser(product.rows, most / unit * unit), product.columns};
}

Tile choose_tile(const MatrixTerm& term, int64_t batches, const TermPlanner& planner) {
  const MatrixTerm* product = find(term, TermKind::product);
  if (product && product->rows_per_matrix && whole_row(term) == 0)
    return tile_of_small_product(*product);
  const Microkernel* microkernel = product ? planner.microkernel_of(*product) : nullptr;
  if (const int64_t row = whole_row(term)) {
    const int64_t unit = microkernel ? microkernel->row_unit : product ? term.rows : 1;
    return {even_rows(term.rows, kScoreElements / greater(row, term.columns), unit), term.columns};
  }
  if (product == nullptr) {
    const int64_t columns = lesser(term.columns, kTileElements);
    return {lesser(term.rows, kTileElements / columns), columns};
  }
  Tile tile = planner.takes_winograd(*product) ? tile_of_winograd(*product, batches, *microkernel)
                                               : tile_of_product(*product, batches, microkernel);
  if (is_flipped(*product)) std::swap(tile.rows, tile.columns);
  return {lesser(tile.rows, term.rows), lesser(tile.columns, term.columns)};
}

// Few columns are few rows once a product is flipped. And weights that are stored transposed are
// then the left factor, whose packing needs no transposition.
bool gains_by_flipping(const MatrixTerm& product, const TermPlanner& planner) {
  const MatrixTerm &left = product.operands[0], &right = product.operands[1];
  if (product.rows_per_matrix) return false;
  if (left.kind != TermKind::memory || right.kind != TermKind::memory) return false;
  const Microkernel* microkernel = planner.microkernel_of(product);
  if (product.columns < product.rows) {
    const bool widens = planner.widens(product) && left.place.column_stride == 1;
    const int64_t few = widens && right.rows >= kLongDepth ? kStreamedRows : kMemoryBoundRows;
    const bool has_lines = left.place.row_stride == 1 || left.place.column_stride == 1;
    return product.columns <= few && has_lines && right.rows >= kLeastDottedDepth;
  }
  if (microkernel == nullptr || right.place.row_stride != 1) return false;
  const bool fills_vectors =
      8 * round_up(product.rows, microkernel->column_unit) <= 9 * product.rows;
  return fills_vectors && product.rows <= kMaxFlippedRows && 2 * product.rows < product.columns;
}

void flip_products(MatrixTerm& term, const TermPlanner& planner) {
  for (MatrixTerm& operand : term.operands) flip_products(operand, planner);
  if (term.kind != TermKind::product || !gains_by_flipping(term, planner)) return;
  std::swap(term.operands[0], term.operands[1]);
  for (MatrixTerm& factor : term.operands) {
    std::swap(factor.rows, factor.columns);
    std::swap(factor.place.row_stride, factor.place.column_stride);
  }
}

// Without bf16 instructions, the first rows of a tile widen an image from where it lies.
void skip_pointwise_windows(MatrixTerm& term, const TermPlanner& planner) {
  for (MatrixTerm& operand : term.operands) skip_pointwise_windows(operand, planner);
  if (term.kind != TermKind::product || !planner.widens(term)) return;
  MatrixTerm& image = term.operands[1];
  if (!is_pointwise(image)) return;
  image.kind = TermKind::memory;
  image.window.clear();
  image.place.row_stride = image.columns;
  image.place.column_stride = 1;
}

// Memory delivers whole rows of weights fastest, so a few rows' product is not cut into columns.
void stream_weights(Context& context, MatrixTerm& term, const TermPlanner& planner) {
  for (MatrixTerm& operand : term.operands) stream_weights(context, operand, planner);
  if (term.kind != TermKind::product || term.rows > kStreamedRows || planner.microkernel_of(term))
    return;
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

void compute(Context& context, MatrixTerm term, int64_t batches, Placement target,
             Bf16Choice choice) {
  static std::atomic<uint64_t> runs;
  const uint64_t run = ++runs;
  TermPlanner planner(batches, choice);
  if (compute_lone_product(context, term, batches, target, choice)) return;
  skip_pointwise_windows(term, planner);
  if (batches == 1) stream_weights(context, term, planner);
  if (batches > 1 && mark_small_products(term) && stack_batches(term, target, batches)) batches = 1;
  if (whole_row(term) == 0) flip_products(term, planner);
  const Tile tile = choose_tile(term, batches, planner);
  const TermPlan plan = planner.plan(term, tile.rows, tile.columns);
  const int64_t down = ceil_div(term.rows, tile.rows),
                across = ceil_div(term.columns, tile.columns);
  // A thread takes neighbouring tiles, which should share their left factor. A convolution's is the
  // same for all batches.
  const bool batches_are_inner = find(term, TermKind::windows) != nullptr;
  const int64_t grain = ceil_div(kWorkPerTask, planner.work + 2000);
  std::atomic<int64_t> threads = 0;
  parallel_ranges(context, batches * down * across, grain, [&](Range tiles) {
    TermMachine machine(planner, run);
    if (machine.is_first()) ++threads;
    for (int64_t k = tiles.begin; k < tiles.end; ++k) {
      const int64_t band = k / across, column = k % across * tile.columns;
      const int64_t batch = batches_are_inner ? band % batches : band / down;
      const int64_t row = (batches_are_inner ? band / batches : band % down) * tile.rows;
      const Range rows{row, lesser(term.rows, row + tile.rows)};
      const Range columns{column, lesser(term.columns, column + tile.columns)};
      const int64_t first =
          target.offset_of(batch) + row * target.row_stride + column * target.column_stride;
      char* to = target.data + first * size_of(term.type);
      if (term.kind == TermKind::program && target.column_stride == 1) {
        machine.write(plan, batch, rows, columns, to, target.row_stride);
      } else {
        store(machine.block(plan, batch, rows, columns), to, target);
      }
    }
  });
  if (threads > most_threads) most_threads = threads.load();
}

}  // namespace ortweld::cpu

#include "cpu/lone_products.h"

#include <algorithm>

#include "cpu/interpreter/flat_schedule.h"
#include "cpu/small_products.h"
#include "cpu/term_planner.h"
#include "cpu/tile_memory.h"

namespace ortweld::cpu {
namespace {

using TermKind = MatrixTerm::Kind;

// The right factor is read for each tile of rows, so it should be near.
constexpr int64_t kMaxRightElements = 16 << 10;
// The left factor is widened about this many at a time, which stay in L1.
constexpr int64_t kLeftElements = 2 << 10;
// A multiple of the rows in each kind of tile.
constexpr int64_t kWholeTiles = 96;
constexpr int64_t kBytesAhead = 8 << 10;
constexpr int64_t kMultiplicationsPerTask = 2 << 20;

bool only_rounds(const MatrixTerm& term) {
  if (term.kind != TermKind::program || term.operands.size() != 1) return false;
  if (term.operands[0].kind != TermKind::product) return false;
  const Graph& graph = bytecode_of(*term.program, {false}).graph;
  const Value& stored = graph[graph[graph.results[0]].operands[0]];
  const Convert* convert = stored.as<Convert>();
  return convert && convert->loop == simd().blocks.narrow_to_bf16 &&
         graph[stored.operands[0]].as<Load>();
}

bool has_dense_rows(const Placement& place, int64_t rows, int64_t columns) {
  const bool is_one_run =
      place.batch.empty() || (place.batch.size() == 1 && place.batch[0].stride == rows * columns);
  return is_one_run && place.row_stride == columns && (columns == 1 || place.column_stride == 1);
}

bool is_transposed(const MatrixTerm& factor) {
  return factor.columns > 1 && factor.place.column_stride != 1;
}

// Pairs must save more than it costs to make them of the right factor's rows. With few columns they
// spare the left factor its widening, which would take as long as the product.
Lanes choose_lanes(const MatrixTerm& product, Bf16Choice choice) {
  const int64_t depth = product.operands[1].rows;
  const bool has_slack = product.rows >= 2 * RoundedProduct::kSlack;
  if (depth % 2 != 0 || !has_slack || std::ranges::any_of(product.operands, is_transposed))
    return Lanes::floats;
  const bool has_instruction = &choice.for_type(product.arithmetic) == simd().pairs.avx512_bf16;
  if (has_instruction && depth >= 8) return Lanes::pairs;
  const bool is_thin = product.columns == 1 || (product.columns <= 3 && depth >= 8);
  return is_thin ? Lanes::split_pairs : Lanes::floats;
}

// Whether the factors are better read where they lie, as they are for a few rows or columns.
bool suits_few_rows(const MatrixTerm& product) {
  constexpr int64_t kManyRows = 64, kLongRow = 24, kFewResults = 32;
  const MatrixTerm &left = product.operands[0], &right = product.operands[1];
  const int64_t rows = product.rows, depth = right.rows, columns = product.columns;
  if (rows <= (is_transposed(right) && depth > kLongRow ? kMemoryBoundRows : 2)) return true;
  if (is_transposed(right) && has_few_long_columns(product) && rows * columns <= kFewResults)
    return true;
  if (rows <= kStreamedRows && depth * columns > kMaxRightElements / 4) return true;
  if (columns == 1 && (rows < kStreamedRows || is_transposed(left))) return true;
  if (is_transposed(left)) return columns <= kMemoryBoundRows && lesser(rows, depth) >= kManyRows;
  // So many short rows share their vectors.
  if (columns == 2 && depth <= 2) return rows >= kManyRows;
  // An odd depth makes no pairs, and widening its rows would take as long as their sums.
  if (columns == 1 && depth % 2 != 0 && depth > 16) return rows > kManyRows;
  return depth >= kLongRow * columns * columns && rows * depth > kLeftElements;
}

bool gains(const MatrixTerm& product, Bf16Choice choice) {
  constexpr int64_t kThin = 16;
  const MatrixTerm& right = product.operands[1];
  const int64_t depth = right.rows, columns = product.columns;
  if (depth > RoundedProduct::kMaxDepth || depth * columns > kMaxRightElements) return false;
  if (suits_few_rows(product)) return false;
  const Microkernel* chosen = &choice.for_type(product.arithmetic);
  if (chosen == &simd().matmul.in_float32 || is_small(product)) return true;
  // With a short side, the bf16 instructions' own tiles save less than their passes cost.
  if (greater(product.rows, columns) < 2 * kThin && !is_transposed(right)) return true;
  if (columns <= (chosen == simd().pairs.avx512_bf16 ? kThin : kThin / 2)) return true;
  return depth <= (choose_lanes(product, choice) == Lanes::pairs || columns <= kThin ? 64 : 32);
}

// For a block of up to this size, widened.
float* room_for(TileMemory& memory, int64_t rows, int64_t columns) {
  constexpr int64_t kSlack = RoundedProduct::kSlack;
  const int64_t floats = greater(2 * rows, rows + kSlack) * columns + kSlack;
  return reinterpret_cast<float*>(memory.reserve(floats * sizeof(float)));
}

void pair_rows(const Block& block, float* out) {
  if (block.columns == 1 && block.is_dense()) {
    memcpy(out, block.data, block.rows * sizeof(uint16_t));
    return;
  }
  const uint16_t* halves = reinterpret_cast<const uint16_t*>(block.data);
  for (int64_t row = 0; row < block.rows; row += 2, out += block.columns) {
    const uint16_t *even = halves + row * block.row_stride, *odd = even + block.row_stride;
    for (int64_t k = 0; k < block.columns; ++k)
      out[k] = bit_cast<float>(even[k] | uint32_t(odd[k]) << 16);
  }
}

// Neighbouring columns are pairs as they lie.
void pair_columns(const Block& block, float* out) {
  const Block one_row{block.data, block.type, 1, block.rows * block.columns, 0, 1};
  const Block& copied = block.is_dense() ? one_row : block;
  simd().blocks.copy(copied, reinterpret_cast<char*>(out), copied.columns);
}

// How many of a matrix's rows are pairs as they lie. The slack after them must be its own, or that
// of the matrices that follow it.
int64_t rows_in_place(const MatrixTerm& left, int64_t batch, int64_t batches) {
  const Block matrix = whole(left, batch);
  if (!matrix.is_dense() || reinterpret_cast<uintptr_t>(matrix.data) % sizeof(float) != 0) return 0;
  const int64_t distance = left.place.offset_of(batch + 1) - left.place.offset_of(batch);
  const bool is_followed = batch + 1 < batches && distance == left.rows * left.columns;
  return is_followed ? left.rows : left.rows - 2 * RoundedProduct::kSlack;
}

// The rows are counted through all batches.
void multiply(const MatrixTerm& product, int64_t batches, Lanes lanes, Range rows, uint16_t* out) {
  const bool has_pairs = lanes != Lanes::floats;
  const MatrixTerm &left = product.operands[0], &right = product.operands[1];
  const int64_t height = product.rows, depth = right.rows, width = right.columns;
  const int64_t row_unit = width == 1 ? 32 : kWholeTiles / 2;
  const int64_t step = lesser(round_up(ceil_div(kLeftElements, depth), row_unit), height);
  const auto prepare_left = has_pairs ? pair_columns : widen_with_spare;
  const auto prepare_right = has_pairs ? pair_rows : widen_with_spare;
  TileMemory for_left, for_right;
  float* ready_left = room_for(for_left, step, depth);
  float* ready_right = room_for(for_right, depth, width);
  const char* prepared = nullptr;
  for (int64_t batch = rows.begin / height; batch * height < rows.end; ++batch) {
    const Block lefts = whole(left, batch), rights = whole(right, batch);
    if (rights.data != prepared) prepare_right(rights, ready_right);
    prepared = rights.data;
    const int64_t first = batch * height;
    const Range own{greater<int64_t>(rows.begin - first, 0), lesser(rows.end - first, height)};
    const int64_t in_place = has_pairs ? lesser(own.end, rows_in_place(left, batch, batches)) : 0;
    for (Range some{own.begin, own.begin}; some.end < own.end;) {
      const bool is_in_place = some.end < in_place;
      some = is_in_place ? Range{some.end, in_place} : after(some, step, own.end);
      const Block part = lefts.part(some, {0, depth});
      if (!is_in_place) prepare_left(part, ready_left);
      const float* ready = is_in_place ? reinterpret_cast<const float*>(part.data) : ready_left;
      simd().matmul.multiply_rounded({.left = ready,
                                      .right = ready_right,
                                      .rows = some.size(),
                                      .depth = has_pairs ? depth / 2 : depth,
                                      .columns = width,
                                      .out = out + (first + some.begin) * width,
                                      .next = part.data + kBytesAhead,
                                      .lanes = lanes});
    }
  }
}

}  // namespace

bool compute_lone_product(Context& context, const MatrixTerm& term, int64_t batches,
                          const Placement& target, Bf16Choice choice) {
  if (!only_rounds(term) || !has_dense_rows(target, term.rows, term.columns)) return false;
  const MatrixTerm& product = term.operands[0];
  for (const MatrixTerm& factor : product.operands) {
    if (factor.kind != TermKind::memory || factor.type != DType::bf16) return false;
  }
  if (!gains(product, choice)) return false;
  // A short side takes about as long as one of a vector.
  const int64_t depth = product.operands[1].rows;
  const int64_t per_row = (depth + 16) * (term.columns + 16);
  int64_t grain = round_up(ceil_div(kMultiplicationsPerTask, per_row), kWholeTiles);
  if (term.rows < 2 * grain) grain = round_up(grain, term.rows);
  const Lanes lanes = choose_lanes(product, choice);
  parallel_ranges(context, batches * term.rows, grain, [&](Range rows) {
    multiply(product, batches, lanes, rows, reinterpret_cast<uint16_t*>(target.data));
  });
  return true;
}

}  // namespace ortweld::cpu

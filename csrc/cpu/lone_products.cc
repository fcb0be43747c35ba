#include "cpu/lone_products.h"

#include <algorithm>

#include "cpu/interpreter/flat_schedule.h"
#include "cpu/small_products.h"
#include "cpu/term_machine.h"

namespace ortweld::cpu {
namespace {

using TermKind = MatrixTerm::Kind;

// The packed right factor is read for each tile of rows, so it should be near.
constexpr int64_t kMaxRightElements = 16 << 10;
constexpr int64_t kMultiplicationsPerTask = 2 << 20;

struct alignas(64) Line {
  char bytes[64];
};

std::unique_ptr<Line[]> lines_for(int64_t bytes) {
  return std::make_unique_for_overwrite<Line[]>(ceil_div(bytes, sizeof(Line)));
}

// The left factor is packed this many rows at a time, which stay in L1.
int64_t rows_at_once(int64_t depth) { return depth <= 32 ? 96 : 48; }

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

bool gains(const MatrixTerm& product, Bf16Choice choice) {
  constexpr int64_t kTinyMatrix = 1 << 10, kShortSide = 16, kLongSide = 64;
  const Microkernel& in_float32 = simd().matmul.in_float32;
  const int64_t rows = product.rows, depth = product.operands[1].rows, columns = product.columns;
  if (depth > in_float32.max_depth || depth * columns > kMaxRightElements) return false;
  // Tiny matrices share their tiles, and short rows their vectors.
  if (rows <= kTinyMatrix / (depth * columns)) return false;
  if (2 * greater(depth, columns) <= in_float32.depth_unit) return false;
  // Few rows need no packing, unless they are too short to stream.
  if (rows <= (columns < kShortSide ? 2 : kStreamedRows)) return false;
  // Few long columns are better off with vectors along the depth.
  const bool has_long_columns = lesser(rows, depth) >= kLongSide;
  if (columns <= (has_long_columns ? kMemoryBoundRows : 1)) return false;
  const Microkernel* chosen = &choice.for_type(product.arithmetic);
  // With so short a side, AVX512-BF16 saves less than the passes cost.
  if (chosen == simd().pairs.avx512_bf16 && lesser(depth, columns) <= kShortSide) return true;
  return chosen == &in_float32 || is_small(product);
}

// For the memory that a block spans, if little of that is gaps.
Prefetcher run_of(const Block& block) {
  if (!block.is_dense() && !block.flipped().is_dense()) return prefetcher_of(block);
  const int64_t bytes = block.rows * block.columns * sizeof(BFloat16);
  return {block.data, bytes > 0, bytes};
}

// The rows are counted through all batches.
void multiply(const MatrixTerm& product, int64_t batches, Range rows, uint16_t* out) {
  const Microkernel& microkernel = simd().matmul.in_float32;
  const MatrixTerm &left = product.operands[0], &right = product.operands[1];
  const int64_t height = product.rows, depth = right.rows, width = right.columns;
  const int64_t step = rows_at_once(depth);
  const int64_t spoilt = width + microkernel.column_unit;
  const auto packed_left = lines_for(step * microkernel.left_row_bytes);
  const auto packed_right = lines_for(round_up(depth, microkernel.depth_unit) *
                                      round_up(width, microkernel.column_unit) * sizeof(float));
  const auto spare = std::make_unique_for_overwrite<uint16_t[]>(step * width + spoilt);

  int64_t batch = rows.begin / height;
  Block lefts = whole(left, batch), rights = whole(right, batch);
  const char* packed = nullptr;
  for (; batch * height < rows.end; ++batch) {
    const int64_t first = batch * height, next = lesser(batch + 1, batches - 1);
    const Block next_lefts = whole(left, next), next_rights = whole(right, next);
    if (rights.data != packed) microkernel.pack_right(rights, packed_right[0].bytes);
    packed = rights.data;
    Prefetcher for_right = next_rights.data == packed ? Prefetcher{} : run_of(next_rights);
    const Range own{greater<int64_t>(rows.begin - first, 0), lesser(rows.end - first, height)};
    for (Range some{own.begin, own.begin}; some.end < own.end;) {
      some = after(some, step, own.end);
      microkernel.pack_left(lefts.part(some, {0, depth}), packed_left[0].bytes);
      const bool is_last = some.end == height;
      const Range coming = after(is_last ? Range{0, 0} : some, step, height);
      const Prefetcher for_left = run_of((is_last ? next_lefts : lefts).part(coming, {0, depth}));
      const Prefetcher for_factors = is_last ? for_left.before(for_right) : for_left;
      const Prefetcher for_out{reinterpret_cast<char*>(out + (first + some.end) * width), 1,
                               coming.size() * width * int64_t(sizeof(BFloat16))};
      // What follows the last rows is not this task's to spoil.
      const bool has_room = (rows.end - first - some.end) * width >= spoilt;
      uint16_t* to = out + (first + some.begin) * width;
      simd().matmul.multiply_rounded({.left = packed_left[0].bytes,
                                      .right = packed_right[0].bytes,
                                      .rows = int(some.size()),
                                      .depth = int(depth),
                                      .columns = int(width),
                                      .prefetcher = for_out.before(for_factors)},
                                     has_room ? to : spare.get());
      if (!has_room) std::copy_n(spare.get(), some.size() * width, to);
    }
    lefts = next_lefts;
    rights = next_rights;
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
  int64_t grain = round_up(ceil_div(kMultiplicationsPerTask, per_row), rows_at_once(depth));
  if (term.rows < 2 * grain) grain = round_up(grain, term.rows);
  parallel_ranges(context, batches * term.rows, grain, [&](Range rows) {
    multiply(product, batches, rows, reinterpret_cast<uint16_t*>(target.data));
  });
  return true;
}

}  // namespace ortweld::cpu

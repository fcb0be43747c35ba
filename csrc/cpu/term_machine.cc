#include "cpu/term_machine.h"

#include <algorithm>
#include <utility>

#include "cpu/interpreter/block_schedule.h"
#include "cpu/small_products.h"
#include "cpu/windows.h"

namespace ortweld::cpu {
namespace {

using TermKind = MatrixTerm::Kind;

// A thread gives back more than this when a run needs far less.
constexpr int64_t kIdleBytes = 16 << 20;

Block dense(const char* data, DType type, Range rows, Range columns) {
  return {data, type, rows.size(), columns.size(), columns.size(), 1};
}

// A part of a right factor in memory. If that is in strips, each row of the block is one.
Block stored_part(const MatrixTerm& right, int64_t batch, Range depths, Range columns) {
  if (right.kind == TermKind::memory) return whole(right, batch).part(depths, columns);
  const int64_t count = right.columns / kStripColumns, length = right.rows * kStripColumns;
  const Block strips{right.place.data, right.type, count, length, length, 1};
  return strips.part({columns.begin / kStripColumns, columns.end / kStripColumns},
                     {depths.begin * kStripColumns, depths.end * kStripColumns});
}

struct Part {
  Range depths, lines;
};

// What a tile with these lines reads of a factor after these depths, or else the next tile does
// first. `all` is the whole factor, whose lines are its rows on the left and its columns on the
// right.
Part next_part(Part now, int64_t step, Part all) {
  if (now.depths.end < all.depths.end) return {after(now.depths, step, all.depths.end), now.lines};
  return {after({0, 0}, step, all.depths.end), after(now.lines, now.lines.size(), all.lines.end)};
}

Prefetcher next_of_left(const MatrixTerm& left, int64_t batch, Part now, int64_t step) {
  const Part next = next_part(now, step, {{0, left.columns}, {0, left.rows}});
  return prefetcher_of(whole(left, batch).flipped().part(next.depths, next.lines));
}

Prefetcher next_of_right(const MatrixTerm& right, int64_t batch, Part now, int64_t step) {
  const Part next = next_part(now, step, {{0, right.rows}, {0, right.columns}});
  return prefetcher_of(stored_part(right, batch, next.depths, next.lines));
}

bool is_read_in_place(const TermPlan& product, Range rows) {
  const Microkernel& microkernel = *product.microkernel;
  const MatrixTerm& left = *product.operands[0].term;
  const int unit = microkernel.unpacked_depth_unit;
  return unit > 0 && left.kind == TermKind::memory && left.place.column_stride == 1 &&
         left.place.row_stride != 0 && rows.size() % microkernel.row_unit == 0 &&
         left.columns % unit == 0;
}

}  // namespace

TermMachine::TermMachine(const TermPlanner& planner, uint64_t run) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local struct {
    uint64_t run = 0;
    int64_t bytes = 0;
    std::unique_ptr<Line[]> lines;
    std::vector<Memo> memos;
  } kept;
  is_cold_ = is_first_ = kept.run != run;
  if (is_first_) {
    if (kept.bytes < planner.bytes || kept.bytes > kIdleBytes + 4 * planner.bytes) {
      kept.bytes = 0;
      kept.lines.reset();
      kept.lines.reset(new Line[planner.bytes / sizeof(Line)]);
      kept.bytes = planner.bytes;
    }
    kept.memos.assign(planner.memos, {});
    kept.run = run;
  }
  memory_ = reinterpret_cast<char*>(kept.lines.get());
  memos_ = kept.memos.data();
}

// If it is not, it will be from now on. Grouped heads thus share the work on their keys.
bool TermMachine::is_remembered(int number, const TermPlan& plan, int64_t batch, Range rows,
                                Range columns) {
  if (plan.varies_with) batch = plan.varies_with->offset_of(batch);
  Memo& memo = memos_[number];
  if (memo.batch == batch && memo.rows == rows && memo.columns == columns) return true;
  memo = {batch, rows, columns};
  return false;
}

Block TermMachine::block(const TermPlan& plan, int64_t batch, Range rows, Range columns) {
  const MatrixTerm& term = *plan.term;
  switch (term.kind) {
    case TermKind::memory:
      return whole(term, batch).part(rows, columns);
    case TermKind::strips:
      return stored_part(term, batch, rows, columns);
    case TermKind::windows:
      gather_windows(term, whole(term, batch).data, rows, columns, memory_ + plan.buffer);
      return dense(memory_ + plan.buffer, term.type, rows, columns);
    case TermKind::program:
      if (!plan.is_right_factor || !is_remembered(plan.memo, plan, batch, rows, columns)) {
        memos_[plan.memo].block = program(plan, batch, rows, columns);
      }
      return memos_[plan.memo].block;
    case TermKind::softmax:
      return softmax(plan, batch, rows, columns);
    case TermKind::concat:
      return concat(plan, batch, rows, columns);
    case TermKind::product:
      break;
  }
  if (term.rows_per_matrix) return small_product(plan, batch, rows, columns);
  if (plan.winograd) return by_winograd(plan, batch, rows, columns);
  if (is_flipped(term)) return multiplied(plan, batch, columns, rows).flipped();
  if (term.operands[1].kind != TermKind::strips) return multiplied(plan, batch, rows, columns);
  const Range strips{columns.begin / kStripUnit * kStripUnit, round_up(columns.end, kStripUnit)};
  const Range wanted{columns.begin - strips.begin, columns.end - strips.begin};
  return multiplied(plan, batch, rows, strips).part({0, rows.size()}, wanted);
}

Block TermMachine::multiplied(const TermPlan& plan, int64_t batch, Range rows, Range columns) {
  if (plan.microkernel) return product(plan, batch, rows, columns);
  return few_rows(plan, batch, rows, columns);
}

TermMachine::Blocks TermMachine::operands(const TermPlan& plan, int64_t batch, Range rows,
                                          Range columns) {
  Blocks blocks;
  for (const TermPlan& operand : plan.operands)
    blocks.push_back(block(operand, batch, rows, columns));
  return blocks;
}

void TermMachine::write(const TermPlan& plan, int64_t batch, Range rows, Range columns, char* out,
                        int64_t out_stride) {
  const Blocks inputs = operands(plan, batch, rows, columns);
  run_on_blocks(*plan.code, inputs, out, out_stride, rows.size(), columns.size());
}

Block TermMachine::program(const TermPlan& plan, int64_t batch, Range rows, Range columns) {
  Blocks inputs = operands(plan, batch, rows, columns);
  // A product takes its right factor either way round, so transposed keys stay as they lie.
  const auto is_strided = [](const Block& input) { return input.column_stride != 1; };
  const bool flips = plan.is_right_factor && std::ranges::all_of(inputs, is_strided);
  char* out = memory_ + plan.buffer;
  if (flips) {
    std::ranges::transform(inputs, inputs.begin(), &Block::flipped);
    std::swap(rows, columns);
  }
  run_on_blocks(*plan.code, inputs, out, columns.size(), rows.size(), columns.size());
  const Block result = dense(out, plan.term->type, rows, columns);
  return flips ? result.flipped() : result;
}

Block TermMachine::softmax(const TermPlan& plan, int64_t batch, Range rows, Range columns) {
  const Range all{0, plan.term->columns};
  const Block scores = block(plan.operands[0], batch, rows, all);
  char* out = memory_ + plan.buffer;
  if (scores.data != out) simd().blocks.copy(scores, out, all.end);
  for (int64_t row = 0; row < rows.size(); ++row) {
    simd().blocks.softmax(reinterpret_cast<float*>(out) + row * all.end, all.end);
  }
  return dense(out, DType::f32, rows, all).part({0, rows.size()}, columns);
}

Block TermMachine::concat(const TermPlan& plan, int64_t batch, Range rows, Range columns) {
  char* out = memory_ + plan.buffer;
  int64_t first = 0;
  for (const TermPlan& piece : plan.operands) {
    const Range wanted{greater<int64_t>(columns.begin - first, 0),
                       lesser(columns.end - first, piece.term->columns)};
    if (wanted.size() > 0) {
      char* to = out + (first + wanted.begin - columns.begin) * size_of(plan.term->type);
      simd().blocks.copy(block(piece, batch, rows, wanted), to, columns.size());
    }
    first += piece.term->columns;
  }
  return dense(out, plan.term->type, rows, columns);
}

Block TermMachine::few_rows(const TermPlan& plan, int64_t batch, Range rows, Range columns) {
  const Range depths{0, plan.operands[1].term->rows};
  float* left = reinterpret_cast<float*>(memory_ + plan.left);
  if (!is_remembered(plan.memo, plan.operands[0], batch, rows, depths)) {
    widen(block(plan.operands[0], batch, rows, depths), left);
  }
  const Block right = block(plan.operands[1], batch, depths, columns);
  FewRowsLoop loop = right.row_stride == 1 ? simd().matmul.dots : simd().matmul.stream;
  if (plan.operands[1].term->kind == TermKind::strips) loop = simd().matmul.strips;
  char* out = memory_ + plan.buffer;
  loop(right, left, depths.end, rows.size(), reinterpret_cast<float*>(out), columns.size());
  return dense(out, DType::f32, rows, columns);
}

// Nothing is packed, since that would take longer than the product.
Block TermMachine::small_product(const TermPlan& plan, int64_t batch, Range rows, Range columns) {
  constexpr int64_t kManyRows = 64;
  const Range depths{0, plan.operands[1].term->rows};
  const int64_t depth = depths.end, width = columns.size(), height = plan.term->rows_per_matrix;
  float* left = reinterpret_cast<float*>(memory_ + plan.left);
  float* right = reinterpret_cast<float*>(memory_ + plan.right);
  const Block lefts = block(plan.operands[0], batch, rows, depths);
  // With one column, or a few rows and transposed keys, the vectors run along the depth.
  const bool is_deep = depth >= kLeastDottedDepth;
  const bool is_column = plan.term->columns == 1;
  const bool has_rows_to_dot =
      is_deep ? height == 1 || height > kStreamedRows : height >= kManyRows;
  const bool dots_rows = is_column && lefts.column_stride == 1 && has_rows_to_dot;
  const bool has_few_rows = height <= (is_column ? kStreamedRows : kMemoryBoundRows);
  const bool may_dot_columns =
      !dots_rows && is_deep && (has_few_rows || (!is_column && has_few_long_columns(*plan.term)));
  if (!dots_rows) widen_with_spare(lefts, left);
  int64_t matrix = rows.begin / height;
  for (Range part{0, 0}; part.end < rows.size(); ++matrix) {
    part = {part.end, lesser(rows.end, (matrix + 1) * height) - rows.begin};
    float* out = reinterpret_cast<float*>(memory_ + plan.buffer) + part.begin * width;
    const float* own = left + part.begin * depth;
    const Block rights = block(plan.operands[1], batch + matrix, depths, columns);
    if (may_dot_columns && rights.row_stride == 1 && (is_column || rights.column_stride > 1)) {
      simd().matmul.dots(rights, own, depth, part.size(), out, width);
      continue;
    }
    if (!is_remembered(plan.memo, plan.operands[1], batch + matrix, depths, columns))
      widen_with_spare(rights, right);
    if (dots_rows) {
      simd().matmul.dots(lefts.part(part, depths).flipped(), right, depth, 1, out, 0);
    } else {
      simd().matmul.small(out, own, right, int(part.size()), int(depth), int(width), nullptr);
    }
  }
  return dense(memory_ + plan.buffer, DType::f32, rows, columns);
}

// Each result that is not finite is replaced alone, so that none depends on the rows of its tile.
Block TermMachine::by_winograd(const TermPlan& plan, int64_t batch, Range rows, Range columns) {
  const MatrixTerm& windows = *plan.operands[1].term;
  const Block filters = block(plan.operands[0], batch, rows, {0, windows.rows});
  float* planes = reinterpret_cast<float*>(memory_ + plan.planes);
  const auto [data, stride, doubtful] =
      plan.winograd->convolve(filters, whole(windows, batch).data, columns, planes);
  for (Range panel{0, 0}; panel.end < columns.size();) {
    panel = after(panel, plan.microkernel->column_unit, columns.size());
    const Range own = rows_not_finite(data, stride, doubtful, panel);
    if (own.size() == 0) continue;
    const Block plain = product(plan, batch, {rows.begin + own.begin, rows.begin + own.end},
                                {columns.begin + panel.begin, columns.begin + panel.end});
    replace_not_finite(data + own.begin * stride + panel.begin, stride, plain);
  }
  return {reinterpret_cast<char*>(data), DType::f32, rows.size(), columns.size(), stride, 1};
}

// Goes through blocks of depths. A right factor that has to be computed comes in panels.
Block TermMachine::product(const TermPlan& plan, int64_t batch, Range rows, Range columns) {
  const Microkernel& microkernel = *plan.microkernel;
  const TermPlan &left = plan.operands[0], &right = plan.operands[1];
  const int64_t depth = right.term->rows, step = plan.depth_step, size = microkernel.element_bytes;
  const bool has_left = plan.keeps_left && is_remembered(plan.memo, left, batch, rows, {0, depth});
  const bool has_right =
      plan.keeps_right && is_remembered(plan.memo + 1, right, batch, {0, depth}, columns);
  const bool is_in_place = is_read_in_place(plan, rows);
  const bool fetches_left = !has_left && left.term->kind == TermKind::memory;
  const bool fetches_right = !has_right && is_stored(*right.term);
  const Block lefts = has_left && !is_in_place ? Block{} : block(left, batch, rows, {0, depth});
  const int64_t width = has_right || fetches_right ? columns.size() : kPanelColumns;
  char* packed_left = memory_ + plan.left;
  char* packed_right = memory_ + plan.right;
  PackedProduct part{.rows = int(rows.size()),
                     .out_stride = round_up(columns.size(), microkernel.column_unit),
                     .left_stride = is_in_place ? lefts.row_stride * size : 0};
  // No tile has fetched a thread's first block. Its rows arrive faster than its panels would.
  if (fetches_right && right.term->kind == TermKind::memory && std::exchange(is_cold_, false)) {
    const Range first_depths{0, lesser(step, depth)};
    prefetcher_of(stored_part(*right.term, batch, first_depths, columns)).fetch(INT32_MAX);
  }
  // The right factor holds no product, so nothing else uses the unit meanwhile.
  microkernel.begin();
  for (Range depths{0, 0}; depths.end < depth;) {
    depths = after(depths, step, depth);
    if (!has_left && !is_in_place)
      microkernel.pack_left(lefts.part({0, lefts.rows}, depths), packed_left);
    part.left = is_in_place ? lefts.data + depths.begin * size : packed_left;
    part.depth = int(depths.size());
    part.accumulates = depths.begin > 0;
    Prefetcher next_left, next_right;
    if (fetches_left && (depths.end < depth || !plan.keeps_left))
      next_left = next_of_left(*left.term, batch, {depths, rows}, step);
    if (fetches_right) next_right = next_of_right(*right.term, batch, {depths, columns}, step);
    part.prefetcher = next_right.before(next_left);
    for (Range panel{columns.begin, columns.begin}; panel.end < columns.end;) {
      panel = after(panel, width, columns.end);
      part.right = packed_right;
      part.columns = int(panel.size());
      part.out = reinterpret_cast<float*>(memory_ + plan.buffer) + (panel.begin - columns.begin);
      if (plan.keeps_right) {
        if (!has_right) microkernel.pack_right(block(right, batch, depths, panel), packed_right);
        microkernel.multiply(part);
        packed_right += round_up(part.depth, microkernel.depth_unit) *
                        round_up(part.columns, microkernel.column_unit) * size;
      } else if (right.term->kind == TermKind::strips) {
        microkernel.multiply_strips(block(right, batch, depths, panel), part, packed_right);
      } else {
        microkernel.multiply_unpacked(block(right, batch, depths, panel), part, packed_right);
      }
      part.prefetcher = {};
    }
    if (plan.keeps_left)
      packed_left += round_up(part.rows, microkernel.row_unit) * plan.left_row_bytes;
  }
  microkernel.end();
  return {memory_ + plan.buffer, DType::f32, rows.size(), columns.size(), part.out_stride, 1};
}

}  // namespace ortweld::cpu

#include "cpu/term_machine.h"

#include <algorithm>
#include <utility>

#include "cpu/interpreter/flat_schedule.h"
#include "cpu/windows.h"

namespace ortweld::cpu {
namespace {

using TermKind = MatrixTerm::Kind;

constexpr int64_t kMaxKeptElements = 4 << 20;
// A thread gives back more than this when a run needs far less.
constexpr int64_t kIdleBytes = 16 << 20;

Block whole(const MatrixTerm& term, int64_t batch) {
  const Placement& place = term.place;
  return {place.data + place.offset_of(batch) * size_of(term.type),
          term.type,
          term.rows,
          term.columns,
          place.row_stride,
          place.column_stride};
}

Block dense(const char* data, DType type, Range rows, Range columns) {
  return {data, type, rows.size(), columns.size(), columns.size(), 1};
}

int64_t panel_bytes(const Microkernel& microkernel, int64_t depth) {
  return kPanelColumns * microkernel.element_bytes *
         round_up(lesser<int64_t>(depth, microkernel.max_depth), microkernel.depth_unit);
}

// The block that is packed after this one.
Prefetcher after(const MatrixTerm& right, int64_t batch, Range depths, Range columns,
                 int64_t max_depth) {
  if (right.kind != TermKind::memory) return {};
  const bool goes_down = depths.end < right.rows;
  const int64_t depth = goes_down ? depths.end : 0,
                column = goes_down ? columns.begin : columns.end;
  if (column == right.columns) return {};
  Block next = whole(right, batch)
                   .part({depth, lesser(right.rows, depth + max_depth)},
                         {column, lesser(right.columns, column + kPanelColumns)});
  if (next.column_stride != 1) next = next.flipped();
  if (next.column_stride != 1) return {};
  const int64_t size = size_of(next.type), skew = reinterpret_cast<uintptr_t>(next.data) % 64;
  return {next.data - skew, next.rows, next.columns * size + skew, next.row_stride * size};
}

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
  const bool takes_dots = right.kind == TermKind::memory && right.place.row_stride == 1;
  const int few_rows = takes_dots ? microkernel.dotted_rows : kStreamedRows;
  return product.rows <= few_rows && has_lines ? nullptr : &microkernel;
}

TermPlan TermPlanner::plan(const MatrixTerm& term, int64_t rows, int64_t columns) {
  TermPlan result{&term};
  if (term.operands.empty()) result.varies_with = &term.place;
  if (term.kind == TermKind::memory) return result;
  result.memo = std::exchange(memos, memos + 2);
  if (term.kind == TermKind::product) {
    plan_product(result, rows, columns);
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
  product.microkernel = microkernel_of(term);
  product.operands.reserve(2);
  product.operands.push_back(plan(term.operands[0], rows, depth));
  if (product.microkernel == nullptr) {
    product.operands.push_back(plan(right, depth, columns));
    product.left = reserve(rows * depth, sizeof(float));
    product.buffer = reserve(rows * columns, sizeof(float));
  } else {
    const Microkernel& microkernel = *product.microkernel;
    const int64_t blocks = ceil_div(depth, microkernel.max_depth);
    const int64_t padded_rows = round_up(rows, microkernel.row_unit);
    product.operands.push_back(
        plan(right, lesser<int64_t>(depth, microkernel.max_depth), lesser(columns, kPanelColumns)));
    product.keeps_right = columns == term.columns && right.kind != TermKind::windows &&
                          depth * columns <= kMaxKeptElements && (rows < term.rows || batches_ > 1);
    const int64_t panels = product.keeps_right ? blocks * ceil_div(columns, kPanelColumns) : 1;
    product.left = reserve(blocks * padded_rows, microkernel.left_row_bytes);
    product.right = reserve(panels, panel_bytes(microkernel, depth));
    product.buffer =
        reserve(padded_rows * round_up(columns, microkernel.column_unit), sizeof(float));
  }
  product.operands[1].is_right_factor = true;
  work += lesser<int64_t>(depth * columns, 1 << 30) * (2 + lesser<int64_t>(rows, 1 << 10) / 8);
}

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
  if (kept.run != run) {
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
  return plan.microkernel ? product(plan, batch, rows, columns)
                          : few_rows(plan, batch, rows, columns);
}

Block TermMachine::program(const TermPlan& plan, int64_t batch, Range rows, Range columns) {
  std::vector<Block> inputs;
  inputs.reserve(plan.operands.size());
  // A product takes its right factor either way round, so transposed keys stay as they lie.
  bool flips = plan.is_right_factor;
  for (const TermPlan& operand : plan.operands) {
    inputs.push_back(block(operand, batch, rows, columns));
    flips &= inputs.back().column_stride != 1;
  }
  char* out = memory_ + plan.buffer;
  if (flips) {
    std::ranges::transform(inputs, inputs.begin(), &Block::flipped);
    std::swap(rows, columns);
  }
  run_on_blocks(*plan.code, inputs, rows.size(), columns.size(), out);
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
  const FewRowsLoop loop = right.row_stride == 1 ? simd().matmul.dots : simd().matmul.stream;
  char* out = memory_ + plan.buffer;
  loop(right, left, depths.end, rows.size(), reinterpret_cast<float*>(out), columns.size());
  return dense(out, DType::f32, rows, columns);
}

Block TermMachine::product(const TermPlan& plan, int64_t batch, Range rows, Range columns) {
  const Microkernel& microkernel = *plan.microkernel;
  const TermPlan &left = plan.operands[0], &right = plan.operands[1];
  const int64_t depth = right.term->rows, step = microkernel.max_depth;
  const int64_t left_bytes =
      round_up(rows.size(), microkernel.row_unit) * microkernel.left_row_bytes;
  if (!is_remembered(plan.memo, left, batch, rows, {0, depth})) {
    const Block all = block(left, batch, rows, {0, depth});
    for (int64_t d = 0; d < depth; d += step) {
      microkernel.pack_left(all.part({0, all.rows}, {d, lesser(depth, d + step)}),
                            memory_ + plan.left + d / step * left_bytes);
    }
  }
  const bool is_packed =
      plan.keeps_right && is_remembered(plan.memo + 1, right, batch, {0, depth}, columns);
  const int64_t stride = round_up(columns.size(), microkernel.column_unit);
  float* out = reinterpret_cast<float*>(memory_ + plan.buffer);
  char* panel = memory_ + plan.right;
  // The right factor holds no product, so nothing else uses the unit meanwhile.
  microkernel.begin();
  for (int64_t column = columns.begin; column < columns.end; column += kPanelColumns) {
    for (int64_t d = 0; d < depth; d += step) {
      const Range depths{d, lesser(depth, d + step)};
      const Range some{column, lesser(columns.end, column + kPanelColumns)};
      const Block source = is_packed ? Block{} : block(right, batch, depths, some);
      const Prefetcher next =
          is_packed ? Prefetcher{} : after(*right.term, batch, depths, some, step);
      const int64_t width = microkernel.l1_columns, strips = ceil_div(some.size(), width);
      for (int64_t k = 0; k < strips; ++k) {
        const Range strip{k * width, lesser(some.size(), (k + 1) * width)};
        if (!is_packed) microkernel.pack_right(source.part({0, source.rows}, strip), panel);
        microkernel.multiply({memory_ + plan.left + d / step * left_bytes, panel, int(rows.size()),
                              int(depths.size()), int(strip.size()),
                              out + (column - columns.begin) + strip.begin, stride, d > 0,
                              next.share(k, strips)});
        if (plan.keeps_right) panel += panel_bytes(microkernel, depth) / kPanelColumns * width;
      }
    }
  }
  microkernel.end();
  return {memory_ + plan.buffer, DType::f32, rows.size(), columns.size(), stride, 1};
}

}  // namespace ortweld::cpu

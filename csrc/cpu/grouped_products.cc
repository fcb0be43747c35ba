#include "cpu/grouped_products.h"

#include <algorithm>

#include "core/grouped_product.h"
#include "cpu/indices.h"
#include "cpu/terms.h"

namespace ortweld::cpu {
namespace {

// What a task gathers and makes should stay in L2.
constexpr int64_t kGatheredElements = 256 << 10, kFewestRows = 96, kMostRows = 512;
// A task packs its rows anew, and memory delivers short pieces of a matrix's rows slowly.
constexpr int64_t kTaskColumns = 512, kColumnUnit = 64;
constexpr int64_t kRowsAhead = 8;
// More rows than this repay packing a matrix, whatever its sizes.
constexpr int64_t kRaggedRows = 24;

// Runs a whole product within one task of the thread pool.
class OneThread final : public Context {
 public:
  void* scratch(int64_t bytes) override { return blocks_.emplace_back(new char[bytes]).get(); }
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) override {
    for (int64_t k = 0; k < count; ++k) task(k);
  }
  void* cuda_stream() override { return nullptr; }
  bool allows_tf32() override { return false; }

 private:
  std::vector<std::unique_ptr<char[]>> blocks_;
};

MatrixTerm term_of(const Block& block) {
  const Placement place{const_cast<char*>(block.data), {}, block.row_stride, block.column_stride};
  return {MatrixTerm::Kind::memory, block.type, block.rows, block.columns, {}, place};
}

// The largest of equal parts that are at most `most` long, once rounded up to a unit.
int64_t even_part(int64_t length, int64_t most, int64_t unit) {
  return lesser(length, round_up(ceil_div(length, ceil_div(length, most)), unit));
}

// A slot is a place in the order of the groups. Without a plan, that is the positions' own order.
struct Slots {
  const GroupedProduct& product;
  const Plan* plan;

  int64_t position(int64_t slot) const { return plan ? plan->order[slot] : slot; }
  int64_t group(int64_t slot) const { return product.group_of(position(slot), fail_on_index); }
  int64_t end_of_group(int64_t slot) const {
    return plan ? plan->offsets[group(slot) + 1] : slot + 1;
  }

  // Small groups share a range, and a large one is cut into equal ranges.
  std::vector<Range> split() const {
    const int64_t most = std::clamp(kGatheredElements / product.depth, kFewestRows, kMostRows);
    const int64_t least = ceil_div(weights_per_task(1), product.depth * product.columns);
    std::vector<Range> ranges;
    for (int64_t slot = 0; slot < product.count; slot = ranges.back().end) {
      const int64_t end = end_of_group(lesser(slot + least, product.count) - 1);
      ranges.push_back({slot, slot + even_part(end - slot, most, 2 * kProductRows)});
    }
    return ranges;
  }
};

// Some slots, times some of their matrices' columns.
class GroupTask {
 public:
  GroupTask(const Slots& slots, Range range, Range columns, Bf16Choice choice)
      : slots_(slots), range_(range), columns_(columns), choice_(choice) {
    constexpr int64_t kLine = 64 / sizeof(float);
    const int64_t left = round_up(range.size() * depth_, kLine);
    const int64_t sums = round_up(range.size() * width_, kLine);
    const int64_t matrix = is_ragged_ ? round_up(depth_ * width_, kLine) : 0;
    const int64_t spare = is_ragged_ ? greater(left, matrix) : 0;
    thread_local std::vector<float> memory;
    memory.resize(greater<size_t>(memory.size(), kLine + left + sums + matrix + spare));
    left_ = memory.data() + -uintptr_t(memory.data()) / sizeof(float) % kLine;
    sums_ = left_ + left;
    widened_ = sums_ + sums;
    spare_ = widened_ + matrix;
  }

  void run() const {
    for (int64_t slot = range_.begin; slot < range_.end;) {
      const Range group{slot, lesser(range_.end, slots_.end_of_group(slot))};
      if (group.end < range_.end) fetch(matrix(group.end).data, depth_ * width_ * matrix_bytes_);
      multiply(group);
      slot = group.end;
    }
  }

 private:
  // The hardware fetches the rest.
  static void fetch(const char* data, int64_t bytes) {
    for (int64_t k = 0; k < lesser<int64_t>(bytes, 2048); k += 64) __builtin_prefetch(data + k);
  }

  Block row(int64_t slot) const {
    const int64_t number = product_.row_of(slots_.position(slot), fail_on_index);
    const char* rows = static_cast<const char*>(product_.rows);
    return {rows + number * row_bytes_, product_.row_type, 1, depth_, depth_, 1};
  }

  Block matrix(int64_t slot) const {
    const int64_t row_stride = product_.is_transposed ? 1 : product_.columns;
    const int64_t column_stride = product_.is_transposed ? depth_ : 1;
    const int64_t first =
        slots_.group(slot) * depth_ * product_.columns + columns_.begin * column_stride;
    const char* data = static_cast<const char*>(product_.matrices) + first * matrix_bytes_;
    return {data, product_.matrix_type, depth_, width_, row_stride, column_stride};
  }

  void multiply(Range group) const {
    const int64_t rows = group.size();
    const Block right = matrix(group.begin);
    if (is_ragged_ && rows <= kRaggedRows) {
      multiply_ragged(wide_rows(group), rows, right);
    } else if (rows <= kStreamedRows) {
      const FewRowsLoop loop = product_.is_transposed ? simd_.matmul.dots : simd_.matmul.stream;
      loop(right, wide_rows(group), depth_, rows, sums_, width_);
    } else {
      multiply_many(gathered_rows(group), right);
    }
    for (int64_t k = 0; k < rows; ++k) store(sums_ + k * width_, slots_.position(group.begin + k));
  }

  void store(const float* sums, int64_t position) const {
    const int64_t first = position * product_.columns + columns_.begin;
    char* result = static_cast<char*>(product_.output) + first * output_bytes_;
    if (product_.output_type == DType::f32) {
      memcpy(result, sums, width_ * sizeof(float));
      return;
    }
    float rounded[kTaskColumns];
    round_(rounded, sums, nullptr, nullptr, int(width_));
    narrow_(result, rounded, nullptr, nullptr, int(width_));
  }

  Block gathered_rows(Range group) const {
    if (group.size() == 1) return row(group.begin);
    char* out = reinterpret_cast<char*>(left_);
    for (int64_t slot = group.begin; slot < group.end; ++slot) {
      fetch(row(lesser(slot + kRowsAhead, range_.end - 1)).data, row_bytes_);
      memcpy(out + (slot - group.begin) * row_bytes_, row(slot).data, row_bytes_);
    }
    return {out, product_.row_type, group.size(), depth_, depth_, 1};
  }

  const float* wide_rows(Range group) const {
    if (product_.row_type == DType::f32)
      return reinterpret_cast<const float*>(gathered_rows(group).data);
    for (int64_t k = 0; k < group.size(); ++k) widen(row(group.begin + k), left_ + k * depth_);
    return left_;
  }

  // The loop for small matrices takes any sizes. A transposed one is its left factor.
  void multiply_ragged(const float* left, int64_t rows, const Block& right) const {
    const float* weights = reinterpret_cast<const float*>(right.data);
    if (right.type != DType::f32) {
      widen({right.data, right.type, 1, depth_ * width_, 0, 1}, widened_);
      weights = widened_;
    }
    const int depth = int(depth_), width = int(width_);
    if (!product_.is_transposed)
      return simd_.matmul.small(sums_, left, weights, int(rows), depth, width, spare_);
    for (int64_t k = 0; k < rows; ++k)
      simd_.matmul.small(sums_ + k * width, weights, left + k * depth, width, depth, 1, spare_);
  }

  void multiply_many(const Block& left, const Block& right) const {
    MatrixTerm term{MatrixTerm::Kind::product, DType::f32, left.rows, width_};
    term.operands = {term_of(left), term_of(right)};
    if (left.type == right.type) term.arithmetic = left.type;
    OneThread thread;
    compute(thread, std::move(term), 1, {reinterpret_cast<char*>(sums_), {}, width_, 1}, choice_);
  }

  // The loops for a few rows take a line of a matrix in steps, and what is left one by one.
  bool has_ragged_lines() const {
    constexpr int64_t kStep = 32, kSlowdown = 8, kMostWeights = 1 << 20;
    const int64_t line = product_.is_transposed ? depth_ : product_.columns;
    return line % kStep * kSlowdown > line && depth_ * width_ <= kMostWeights;
  }

  const Slots& slots_;
  const Range range_, columns_;
  const Bf16Choice choice_;
  const GroupedProduct& product_ = slots_.product;
  const Simd& simd_ = simd();
  const int64_t depth_ = product_.depth, width_ = columns_.size();
  const int64_t row_bytes_ = depth_ * size_of(product_.row_type);
  const int64_t matrix_bytes_ = size_of(product_.matrix_type);
  const int64_t output_bytes_ = size_of(product_.output_type);
  const BlockLoop round_ = simd_.elementwise.cast(DType::f32, product_.output_type, false);
  const BlockLoop narrow_ = simd_.elementwise.narrow(product_.output_type);
  const bool is_ragged_ = has_ragged_lines();
  float *left_, *sums_, *widened_, *spare_;
};

// Sorting takes time for each matrix and each row. It pays if large matrices are read less often,
// or if small ones get enough rows for a microkernel.
bool gains_by_sorting(const GroupedProduct& product) {
  constexpr int64_t kSmallMatrix = 1024, kMatricesPerRow = 16;
  if (product.depth * product.columns <= kSmallMatrix)
    return product.count / kRaggedRows > product.matrix_count;
  return product.count > product.matrix_count / kMatricesPerRow;
}

}  // namespace

void multiply_groups(Context& context, Device& device, const GroupedProduct& product,
                     Bf16Choice choice) {
  check_indices(context, product.groups, product.count / product.group_repeats,
                product.matrix_count);
  if (product.sources.data != nullptr) {
    check_indices(context, product.sources, product.count / product.row_repeats, product.row_count);
  }
  const Plan* plan = gains_by_sorting(product) ? &product.sort_by_group(context, device) : nullptr;
  const Slots slots{product, plan};
  const std::vector<Range> ranges = slots.split();
  const int64_t width = even_part(product.columns, kTaskColumns, kColumnUnit);
  const int64_t across = ceil_div(product.columns, width);
  context.parallel_for(std::ssize(ranges) * across, [&](int64_t task) {
    const int64_t column = task % across * width;
    const Range columns{column, lesser(product.columns, column + width)};
    GroupTask(slots, ranges[task / across], columns, choice).run();
  });
}

}  // namespace ortweld::cpu

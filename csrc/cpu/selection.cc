// Runs a selection. A task has some rows of one matrix and a segment of their columns, or several
// small matrices. It computes their scores a tile at a time with the interpreter, and selects while
// the tile is in the cache.
#include "cpu/selection.h"

#include <algorithm>
#include <numeric>

#include "cpu/choosing.h"
#include "cpu/interpreter/block_schedule.h"
#include "cpu/interpreter/flat_schedule.h"

namespace ortweld::cpu {
namespace {

// Enough rows to make light of packing a product's columns.
constexpr int64_t kTaskRows = 192;
constexpr int64_t kWantedTasks = 64, kSegmentUnit = 4 * kMaxPiece;
constexpr int64_t kTileElements = 4096;
// Points of so few coordinates would fill little of each vector.
constexpr int64_t kFewCoordinates = 8;

// They fill the microkernel's blocks, and short ones also the lanes in which they are ranked.
int64_t tile_rows(int64_t columns) {
  const int64_t unit = simd().matmul.in_float32.row_unit;
  return round_up(kTileElements / columns,
                  columns <= kMaxShortRow ? std::lcm(unit, kRankedRows) : unit);
}

// Lines are rows that are counted through all matrices.
struct Task {
  Range batches, rows, lines, columns;
  int64_t segment;
};

// How many matrices lie one below another in a task. They make one tile.
int64_t stack_height(const SelectionJob& job) {
  if (job.columns() > kMaxPiece) return 1;
  const int64_t lines = lesser(kTaskRows, kTileElements / job.columns());
  return std::clamp<int64_t>(lines / job.rows(), 1, job.batches());
}

// A job, cut into tasks. A run is one line's segment, and runs are numbered in row-major order.
struct Tasks {
  explicit Tasks(const SelectionJob& job) : job(job) {}

  Task operator[](int64_t k) const {
    const int64_t segment = k % segments;
    const int64_t row = k / segments % blocks * kTaskRows;
    const int64_t batch = k / segments / blocks * height;
    Task task{.segment = segment};
    task.batches = {batch, lesser(batch + height, batches)};
    task.rows = {row, lesser(row + kTaskRows, job.rows())};
    task.lines = {batch * job.rows() + row, (task.batches.end - 1) * job.rows() + task.rows.end};
    task.columns = {segment * length, lesser((segment + 1) * length, job.columns())};
    return task;
  }

  int64_t run_of(const Task& task, int64_t line) const { return line * segments + task.segment; }

  const SelectionJob& job;
  const int64_t batches = job.batches();
  const int64_t length = job.segment_length(kTaskRows, kWantedTasks, kSegmentUnit);
  const int64_t segments = ceil_div(job.columns(), length);
  const int64_t blocks = ceil_div(job.rows(), kTaskRows);
  const int64_t height = stack_height(job);
  const int64_t count = ceil_div(batches, height) * blocks * segments;
  const int64_t runs = batches * job.rows() * segments;
};

// Dense scores.
struct Tile {
  Range lines, columns;
  const char* scores;
};

// The same part of some neighbouring matrices of an operand.
struct Stack {
  const Matrices& all;
  DType type;
  Range batches, rows, columns;

  Block operator[](int64_t k) const {
    const int64_t offset = all.offset_of(batches.begin + k);
    const char* data = static_cast<const char*>(all.data) + offset * size_of(type);
    return Block{data, type, 0, 0, all.row_stride, all.column_stride}.part(rows, columns);
  }

  // Whether each matrix starts so many elements after the one before.
  bool advances_by(int64_t elements) const {
    return batches.size() == 1 || (all.axes == 1 && all.strides[0] == elements);
  }
};

// It is kept for the thread's next task.
class TileMemory {
 public:
  char* reserve(int64_t bytes) {
    if (std::ssize(lines_) * 64 < bytes) lines_.resize(ceil_div(bytes, 64));
    return lines_.data()->bytes;
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

// The matrices, one below another. They are copied if their rows do not lie evenly apart.
Block as_one_block(const Stack& stack, TileMemory& memory) {
  const Block first = stack[0];
  const int64_t count = stack.batches.size();
  Block whole = first;
  whole.rows *= count;
  if (first.rows == 1 && count > 1) whole.row_stride = stack.all.strides[0];
  if (stack.advances_by(first.rows * whole.row_stride)) return whole;
  const int64_t row_bytes = first.columns * size_of(first.type);
  char* copy = memory.reserve(whole.rows * row_bytes);
  if (stack.all.axes == 1 && first.rows < count) {
    // Fewer calls take a row of each matrix at a time.
    for (int64_t row = 0; row < first.rows; ++row) {
      Block lines = first.part({row, row + count}, {0, first.columns});
      lines.row_stride = stack.all.strides[0];
      simd().blocks.copy(lines, copy + row * row_bytes, first.rows * first.columns);
    }
  } else {
    for (int64_t k = 0; k < count; ++k)
      simd().blocks.copy(stack[k], copy + k * first.rows * row_bytes, first.columns);
  }
  return {copy, first.type, whole.rows, first.columns, first.columns, 1};
}

// The tiles of a product, whose right factor is packed once for all the rows of a task.
class PackedTiles {
 public:
  void set_columns(const Block& given) {
    const Block right =
        given.row_stride == 1 && given.rows <= kFewCoordinates ? apart(given) : given;
    columns_ = right.columns;
    right_bytes_ = round_up(kernel_.max_depth, kernel_.depth_unit) *
                   round_up(right.columns, kernel_.column_unit) * kernel_.element_bytes;
    char* packed = right_.reserve(ceil_div(right.rows, kernel_.max_depth) * right_bytes_);
    for (int64_t first = 0; first < right.rows; first += kernel_.max_depth, packed += right_bytes_)
      kernel_.pack_right(right.part(depths_from(first, right.rows), {0, columns_}), packed);
  }

  Block multiply(const Block& left) {
    const int64_t rows = round_up(left.rows, kernel_.row_unit);
    const int64_t stride = round_up(columns_, kernel_.column_unit);
    char* out = out_.reserve(rows * stride * sizeof(float));
    char* packed = left_.reserve(rows * kernel_.left_row_bytes);
    const char* right = right_.reserve(0);
    for (int64_t first = 0; first < left.columns; first += kernel_.max_depth) {
      const Range depths = depths_from(first, left.columns);
      kernel_.pack_left(left.part({0, left.rows}, depths), packed);
      kernel_.multiply({packed, right, int(left.rows), int(depths.size()), int(columns_),
                        reinterpret_cast<float*>(out), stride, first > 0});
      right += right_bytes_;
    }
    return {out, DType::f32, left.rows, columns_, stride, 1};
  }

 private:
  // With a row for each coordinate.
  Block apart(const Block& points) {
    constexpr int64_t kStride = kMaxPiece + 16;
    char* copy = points_.reserve(points.rows * kStride * sizeof(float));
    simd().blocks.copy(points, copy, kStride);
    return {copy, DType::f32, points.rows, points.columns, kStride, 1};
  }

  Range depths_from(int64_t first, int64_t depth) const {
    return {first, lesser(first + kernel_.max_depth, depth)};
  }

  const Microkernel& kernel_ = simd().matmul.in_float32;
  TileMemory points_, left_, right_, out_;
  int64_t columns_ = 0, right_bytes_ = 0;
};

// Few rows would not repay any copy of the right factor, and read it where it lies.
Block multiply_in_place(const Stack& left, const Stack& right, TileMemory& memory) {
  const FewRowsLoop loop = right.all.row_stride == 1 ? simd().matmul.dots : simd().matmul.stream;
  const int64_t rows = left.rows.size();
  const int64_t lines = left.batches.size() * rows;
  const int64_t stride = round_up(right.columns.size(), simd().matmul.in_float32.column_unit);
  char* out = memory.reserve(lines * stride * sizeof(float));
  for (int64_t k = 0; k < left.batches.size(); ++k) {
    loop(right[k], reinterpret_cast<const float*>(left[k].data), left.all.row_stride, rows,
         reinterpret_cast<float*>(out) + k * rows * stride, stride);
  }
  return {out, DType::f32, lines, right.columns.size(), stride, 1};
}

// The tiles of squared distances, and of products too small to repay packing. The right factor
// gets a row for each coordinate.
class PointTiles {
 public:
  // The matrices' columns come side by side.
  void set_columns(const Stack& right) {
    const int64_t count = right.batches.size();
    columns_ = right.columns.size();
    // An odd number of units keeps the rows from competing for the same sets of the cache. The last
    // matrix is read in whole units too.
    const int64_t reach = (count - 1) * columns_ + round_up(columns_, kPointsUnit);
    stride_ = (ceil_div(reach, kPointsUnit) | 1) * kPointsUnit;
    char* copy = right_.reserve(right.rows.size() * stride_ * sizeof(float));
    const int64_t together = right.advances_by(columns_ * right.all.column_stride) ? count : 1;
    for (int64_t k = 0; k < count; k += together) {
      Block points = right[k];
      points.columns *= together;
      simd().blocks.copy(points, copy + k * columns_ * sizeof(float), stride_);
    }
  }

  Block multiply(const Stack& left, bool subtracts) {
    const ChoosingLoops& loops = simd().choosing;
    const auto loop = subtracts ? loops.squared_distances : loops.inner_products;
    const int64_t lines = left.batches.size() * left.rows.size();
    const int64_t stride = round_up(columns_, kPointsUnit);
    char* out = out_.reserve(lines * stride * sizeof(float));
    PairSums job{.right = reinterpret_cast<const float*>(right_.reserve(0)),
                 .columns = columns_,
                 .right_stride = stride_,
                 .out = reinterpret_cast<float*>(out),
                 .out_stride = stride};
    for (int64_t k = 0; k < left.batches.size(); ++k) {
      job.left = left[k];
      loop(job);
      job.right += columns_;
      job.out += left.rows.size() * stride;
    }
    return {out, DType::f32, lines, columns_, stride, 1};
  }

 private:
  TileMemory right_, out_;
  int64_t columns_ = 0, stride_ = 0;
};

enum class Multiplier { none, packed, in_place, points };

Multiplier choose_multiplier(const Selection& selection, const Tasks& tasks) {
  constexpr int64_t kFewColumns = 64, kShallow = 32;
  if (!selection.product) return Multiplier::none;
  if (selection.subtracts) return Multiplier::points;
  const SelectionJob& job = tasks.job;
  const Matrices& right = job.operands.back();
  const bool is_small = tasks.height > 1 || job.columns() <= kFewColumns;
  if (is_small && selection.depth <= kShallow) return Multiplier::points;
  if (job.rows() <= kMemoryBoundRows && job.operands[*selection.product].column_stride == 1) {
    if (right.row_stride == 1 && selection.depth <= kFewCoordinates) return Multiplier::points;
    if (right.row_stride == 1 || right.column_stride == 1) return Multiplier::in_place;
  }
  return is_small ? Multiplier::points : Multiplier::packed;
}

struct Pair {
  uint32_t line, column;  // the line counts from the task's first
};

// Adds the tile's true pairs, and counts those of each of the task's lines.
void list_pairs(const Task& task, const Tile& tile, std::vector<Pair>& pairs, int64_t* counts) {
  // Shorter lines are searched several at a time.
  constexpr uint32_t kLongLine = 48;
  const uint32_t n = uint32_t(tile.columns.size());
  const int64_t step = n < kLongLine ? kMaxPiece / n : 1;
  // Any place in a piece, times this and over the scale, is its quotient by n.
  constexpr uint32_t kScale = kMaxPiece * kMaxPiece;
  const uint32_t reciprocal = kScale / n + 1;
  const Bool* flags = reinterpret_cast<const Bool*>(tile.scores);
  for (int64_t line = tile.lines.begin; line < tile.lines.end; line += step) {
    uint32_t places[kMaxPiece];
    const int length = int(lesser(step, tile.lines.end - line) * n);
    const int count = simd().choosing.list_true(flags, length, places);
    flags += length;
    const Pair first{uint32_t(line - task.lines.begin), uint32_t(tile.columns.begin)};
    pairs.resize(pairs.size() + count);
    const std::span<Pair> added = std::span(pairs).last(count);
    if (step == 1) {
      for (int k = 0; k < count; ++k) added[k] = {first.line, first.column + places[k]};
      counts[first.line] += count;
      continue;
    }
    for (int k = 0; k < count; ++k) {
      const uint32_t below = places[k] * reciprocal / kScale;
      added[k] = {first.line + below, first.column + places[k] - below * n};
      ++counts[first.line + below];
    }
  }
}

std::vector<bool> scalars_among(std::span<const Selection::Operand> operands) {
  std::vector<bool> is_scalar;
  for (const auto [has_rows, has_columns] : operands)
    is_scalar.push_back(!has_rows && !has_columns);
  return is_scalar;
}

class TiledSelection final : public SelectionExecutable {
 public:
  explicit TiledSelection(const Selection& selection)
      : selection_(selection),
        scores_(compile(selection.scores)),
        code_(bytecode_of(*scores_, scalars_among(selection.operands))) {}

  void run(Context& context, const SelectionJob& job) const override {
    const Tasks tasks(job);
    if (selection_.count == 0) return keep_true(context, tasks);
    if (has_short_rows(tasks)) return keep_best_of_short_rows(context, tasks);
    keep_best(context, tasks);
  }

 private:
  // Calls take(tile), from left to right in each line.
  template <class Take>
  void for_each_tile(const Tasks& tasks, const Task& task, Take take) const {
    struct Memory {
      PackedTiles packed;
      PointTiles points;
      TileMemory scores, copies[kMaxInputs];
      std::vector<Block> inputs;
    };
    thread_local Memory kept;
    auto& [packed, points, memory, copies, inputs] = kept;
    const SelectionJob& job = tasks.job;
    const Program& program = selection_.scores;
    const int size = size_of(program[program.outputs[0]].type);
    const Range depths{0, selection_.depth};
    const Matrices right_factor = selection_.product ? job.operands.back() : Matrices{};
    const Multiplier multiplier = choose_multiplier(selection_, tasks);
    for (int64_t first = task.columns.begin; first < task.columns.end; first += kMaxPiece) {
      const Range columns{first, lesser(first + kMaxPiece, task.columns.end)};
      const int64_t n = columns.size();
      const Stack right{right_factor, DType::f32, task.batches, depths, columns};
      if (multiplier == Multiplier::packed) packed.set_columns(right[0]);
      if (multiplier == Multiplier::points) points.set_columns(right);
      const int64_t step = tile_rows(n);
      for (int64_t row = task.rows.begin; row < task.rows.end; row += step) {
        const Range rows{row, lesser(row + step, task.rows.end)};
        inputs.clear();
        for (int k = 0; k < std::ssize(program.input_types); ++k) {
          const bool is_factor = k == selection_.product;
          const Stack operand{job.operands[k], program.input_types[k], task.batches, rows,
                              is_factor ? depths : columns};
          if (!is_factor) {
            inputs.push_back(as_one_block(operand, copies[k]));
          } else if (multiplier == Multiplier::packed) {
            inputs.push_back(packed.multiply(operand[0]));
          } else if (multiplier == Multiplier::points) {
            inputs.push_back(points.multiply(operand, selection_.subtracts));
          } else {
            inputs.push_back(multiply_in_place(operand, right, copies[k]));
          }
        }
        const int64_t line = task.lines.begin + row - task.rows.begin;
        const int64_t lines = task.batches.size() * rows.size();
        char* scores = memory.reserve(lines * n * size);
        run_on_blocks(code_, inputs, scores, n, lines, n);
        take(Tile{{line, line + lines}, columns, scores});
      }
    }
  }

  // Side by side, each score passes each place of the list, however few of the lanes have a row.
  // Alone, a row takes longer to start than a short one takes to rank.
  bool has_short_rows(const Tasks& tasks) const {
    constexpr int64_t kStepsOfLoneRow = 80;
    const int64_t columns = tasks.job.columns();
    const int64_t lanes = lesser<int64_t>(tasks.runs, kRankedRows);
    return columns <= kMaxShortRow && columns * selection_.count <= lanes * kStepsOfLoneRow;
  }

  void keep_best_of_short_rows(Context& context, const Tasks& tasks) const {
    const SelectionJob& job = tasks.job;
    context.parallel_for(tasks.count, [&](int64_t number) {
      for_each_tile(tasks, tasks[number], [&](const Tile& tile) {
        BestOfRows best{job.values, job.indices, selection_.count, selection_.wants_largest};
        if (best.values) best.values += tile.lines.begin * best.count;
        if (best.indices) best.indices += tile.lines.begin * best.count;
        simd().choosing.rank_short_rows(reinterpret_cast<const float*>(tile.scores),
                                        int(tile.lines.size()), int(tile.columns.size()), best);
      });
    });
  }

  void keep_best(Context& context, const Tasks& tasks) const {
    const SelectionJob& job = tasks.job;
    const int count = selection_.count;
    const auto write = [&](int64_t row, const Rank* ranks) {
      for (int k = 0; k < count && job.indices; ++k)
        job.indices[row * count + k] = column_of(ranks[k]);
      for (int k = 0; k < count && job.values; ++k)
        job.values[row * count + k] = score_of(ranks[k], selection_.wants_largest);
    };
    // A last segment may be too short to fill its list, whose rest is then the worst rank.
    std::vector<Rank> of_segments(tasks.segments > 1 ? tasks.runs * count : 0);
    context.parallel_for(tasks.count, [&](int64_t number) {
      const Task task = tasks[number];
      thread_local TileMemory memory;
      Rank* own = reinterpret_cast<Rank*>(memory.reserve(kTaskRows * count * sizeof(Rank)));
      Shortlist lists[kTaskRows];
      for (int64_t k = 0; k < task.lines.size(); ++k) {
        const int64_t run = tasks.run_of(task, task.lines.begin + k);
        Rank* ranks = of_segments.empty() ? own + k * count : &of_segments[run * count];
        lists[k] = {ranks, 0, count, selection_.wants_largest};
      }
      for_each_tile(tasks, task, [&](const Tile& tile) {
        const float* scores = reinterpret_cast<const float*>(tile.scores);
        const int n = int(tile.columns.size());
        for (int64_t line = tile.lines.begin; line < tile.lines.end; ++line, scores += n)
          simd().choosing.offer(lists[line - task.lines.begin], scores, n,
                                uint32_t(tile.columns.begin));
      });
      for (int64_t k = 0; k < task.lines.size() && of_segments.empty(); ++k)
        write(task.lines.begin + k, lists[k].ranks);
    });
    if (of_segments.empty()) return;
    parallel_ranges(context, tasks.runs / tasks.segments, kTaskRows / 8, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        Rank* ranks = &of_segments[row * tasks.segments * count];
        std::partial_sort(ranks, ranks + count, ranks + tasks.segments * count, std::greater());
        write(row, ranks);
      }
    });
  }

  // Each task lists what it finds. Once all have counted, each knows where that goes.
  void keep_true(Context& context, const Tasks& tasks) const {
    const SelectionJob& job = tasks.job;
    std::vector<std::vector<Pair>> found(tasks.count);
    std::vector<int64_t> starts(tasks.runs + 1);
    context.parallel_for(tasks.count, [&](int64_t number) {
      const Task task = tasks[number];
      int64_t counts[kTaskRows] = {};
      for_each_tile(tasks, task,
                    [&](const Tile& tile) { list_pairs(task, tile, found[number], counts); });
      for (int64_t line = task.lines.begin; line < task.lines.end; ++line)
        starts[tasks.run_of(task, line) + 1] = counts[line - task.lines.begin];
    });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    const int64_t total = starts.back();
    int64_t* coordinates = job.allocate(total);
    context.parallel_for(total > 0 ? tasks.count : 0, [&](int64_t number) {
      const Task task = tasks[number];
      int64_t next[kTaskRows];
      for (int64_t line = task.lines.begin; line < task.lines.end; ++line) {
        const int64_t run = tasks.run_of(task, line);
        next[line - task.lines.begin] = starts[run];
        int64_t rest = line;
        for (int axis = job.space.rank() - 2; axis >= 0; --axis) {
          int64_t* entries = coordinates + axis * total;
          std::fill(entries + starts[run], entries + starts[run + 1], rest % job.space[axis]);
          rest /= job.space[axis];
        }
      }
      int64_t* columns = coordinates + (job.space.rank() - 1) * total;
      for (const Pair& pair : found[number]) columns[next[pair.line]++] = pair.column;
    });
  }

  Selection selection_;
  std::shared_ptr<const Executable> scores_;
  const Bytecode& code_;
};

}  // namespace

std::unique_ptr<const SelectionExecutable> compile(const Selection& selection) {
  return std::make_unique<TiledSelection>(selection);
}

}  // namespace ortweld::cpu

// Runs a selection. A task has some rows of one matrix and a segment of their columns, or several
// small matrices. It computes their scores a tile at a time with the interpreter, and selects while
// the tile is in the cache.
#include "cpu/selection.h"

#include <algorithm>
#include <numeric>

#include "cpu/choosing.h"
#include "cpu/interpreter/block_schedule.h"
#include "cpu/interpreter/flat_schedule.h"
#include "cpu/score_tiles.h"

namespace ortweld::cpu {
namespace {

// Enough rows to make light of packing a product's columns.
constexpr int64_t kTaskRows = 192;
constexpr int64_t kWantedTasks = 64, kSegmentUnit = 4 * kMaxPiece;
constexpr int64_t kTileElements = 4096;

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
        is_scalar_(scalars_among(selection.operands)),
        code_(bytecode_of(*scores_, is_scalar_)),
        code_without_scalars_(bytecode_of(*scores_, std::vector<bool>(is_scalar_.size()))) {}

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
        bool has_scalars = true;
        for (int k = 0; k < std::ssize(program.input_types); ++k) {
          const bool is_factor = k == selection_.product;
          const Stack operand{job.operands[k], program.input_types[k], task.batches, rows,
                              is_factor ? depths : columns};
          // One number for each matrix is no scalar in a stack of them.
          if (is_scalar_[k] && !operand.advances_by(0)) has_scalars = false;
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
        run_on_blocks(has_scalars ? code_ : code_without_scalars_, inputs, scores, n, lines, n);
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
  std::vector<bool> is_scalar_;
  const Bytecode& code_;
  const Bytecode& code_without_scalars_;
};

}  // namespace

std::unique_ptr<const SelectionExecutable> compile(const Selection& selection) {
  return std::make_unique<TiledSelection>(selection);
}

}  // namespace ortweld::cpu

// Runs a selection. A task has some rows of one matrix, and a segment of their columns. It computes
// their scores a tile at a time with the interpreter, and selects while the tile is in the cache.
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

struct Task {
  int64_t batch, segment;
  Range rows, columns;
};

// A job, cut into tasks. A run is one row's segment, and runs are numbered in row-major order.
struct Tasks {
  explicit Tasks(const SelectionJob& job) : job(job) {}

  Task operator[](int64_t k) const {
    const int64_t segment = k % segments;
    const int64_t first = k / segments % blocks * kTaskRows;
    return {k / segments / blocks,
            segment,
            {first, lesser(first + kTaskRows, job.rows())},
            {segment * length, lesser((segment + 1) * length, job.columns())}};
  }

  int64_t run_of(const Task& task, int64_t row) const {
    return (task.batch * job.rows() + row) * segments + task.segment;
  }

  const SelectionJob& job;
  const int64_t length = job.segment_length(kTaskRows, kWantedTasks, kSegmentUnit);
  const int64_t segments = ceil_div(job.columns(), length);
  const int64_t blocks = ceil_div(job.rows(), kTaskRows);
  const int64_t count = job.batches() * blocks * segments;
  const int64_t runs = job.batches() * job.rows() * segments;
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

// The tiles of a product, whose right factor is packed once for all the rows of a task.
class ProductTiles {
 public:
  // Few rows would not repay the packing, and read the factor where it lies.
  void set_columns(const Block& given, bool has_few_rows) {
    const Block right =
        given.row_stride == 1 && given.rows <= kFewCoordinates ? apart(given) : given;
    columns_ = right.columns;
    unpacked_.reset();
    if (has_few_rows && (right.row_stride == 1 || right.column_stride == 1)) unpacked_ = right;
    if (unpacked_) return;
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
    if (unpacked_) {
      const FewRowsLoop loop =
          unpacked_->row_stride == 1 ? simd().matmul.dots : simd().matmul.stream;
      loop(*unpacked_, reinterpret_cast<const float*>(left.data), left.row_stride, left.rows,
           reinterpret_cast<float*>(out), stride);
      return {out, DType::f32, left.rows, columns_, stride, 1};
    }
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
  // Points of so few coordinates would fill little of each vector.
  static constexpr int64_t kFewCoordinates = 8;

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
  std::optional<Block> unpacked_;
  int64_t columns_ = 0, right_bytes_ = 0;
};

// Likewise for squared distances.
class DistanceTiles {
 public:
  void set_columns(const Block& right) {
    columns_ = right.columns;
    // An odd number of units keeps the rows from competing for the same sets of the cache.
    stride_ = (ceil_div(columns_, kDistanceColumns) | 1) * kDistanceColumns;
    simd().blocks.copy(right, right_.reserve(right.rows * stride_ * sizeof(float)), stride_);
  }

  Block multiply(const Block& left) {
    char* out = out_.reserve(left.rows * stride_ * sizeof(float));
    simd().choosing.distances(left, reinterpret_cast<const float*>(right_.reserve(0)), stride_,
                              reinterpret_cast<float*>(out));
    return {out, DType::f32, left.rows, columns_, stride_, 1};
  }

 private:
  TileMemory right_, out_;
  int64_t columns_ = 0, stride_ = 0;
};

class TiledSelection final : public SelectionExecutable {
 public:
  explicit TiledSelection(const Selection& selection)
      : selection_(selection), scores_(compile(selection.scores)) {}

  void run(Context& context, const SelectionJob& job) const override {
    std::vector<bool> is_scalar;
    for (size_t k = 0; k < selection_.operands.size(); ++k) {
      const auto [has_rows, has_columns] = selection_.operands[k];
      is_scalar.push_back(!has_rows && !has_columns);
    }
    const Bytecode& code = bytecode_of(*scores_, is_scalar);
    selection_.count > 0 ? keep_best(context, Tasks(job), code)
                         : keep_true(context, Tasks(job), code);
  }

 private:
  // Calls take(row, first column, scores, n) for pieces of rows, from left to right in each.
  template <class Take>
  void for_each_piece(const SelectionJob& job, const Task& task, const Bytecode& code,
                      Take take) const {
    thread_local ProductTiles product;
    thread_local DistanceTiles distances;
    thread_local TileMemory memory;
    thread_local std::vector<Block> inputs;
    const auto matrix = [&](size_t k, DType type) {
      const Matrices& all = job.operands[k];
      const char* data = static_cast<const char*>(all.data);
      return Block{data + all.offset_of(task.batch) * size_of(type),
                   type,
                   0,
                   0,
                   all.row_stride,
                   all.column_stride};
    };
    const Program& program = selection_.scores;
    const int size = size_of(program[program.outputs[0]].type);
    const Range depths{0, selection_.depth};
    for (int64_t first = task.columns.begin; first < task.columns.end; first += kMaxPiece) {
      const Range columns{first, lesser(first + kMaxPiece, task.columns.end)};
      const int64_t n = columns.size();
      const int64_t step = round_up(kTileElements / n, simd().matmul.in_float32.row_unit);
      char* scores = memory.reserve(step * n * size);
      if (selection_.product) {
        const Block right = matrix(job.operands.size() - 1, DType::f32).part(depths, columns);
        const bool is_dense = job.operands[*selection_.product].column_stride == 1;
        selection_.subtracts
            ? distances.set_columns(right)
            : product.set_columns(right, is_dense && job.rows() <= kMemoryBoundRows);
      }
      for (int64_t row = task.rows.begin; row < task.rows.end; row += step) {
        const Range rows{row, lesser(row + step, task.rows.end)};
        inputs.clear();
        for (int k = 0; k < std::ssize(program.input_types); ++k) {
          const Block whole = matrix(k, program.input_types[k]);
          if (k != selection_.product) {
            inputs.push_back(whole.part(rows, columns));
            continue;
          }
          const Block left = whole.part(rows, depths);
          inputs.push_back(selection_.subtracts ? distances.multiply(left)
                                                : product.multiply(left));
        }
        run_on_blocks(code, inputs, scores, n, rows.size(), n);
        for (int64_t k = 0; k < rows.size(); ++k)
          take(row + k, uint32_t(first), scores + k * n * size, int(n));
      }
    }
  }

  void keep_best(Context& context, const Tasks& tasks, const Bytecode& code) const {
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
      for (int64_t k = 0; k < task.rows.size(); ++k) {
        const int64_t run = tasks.run_of(task, task.rows.begin + k);
        Rank* ranks = of_segments.empty() ? own + k * count : &of_segments[run * count];
        lists[k] = {ranks, 0, count, selection_.wants_largest};
      }
      for_each_piece(job, task, code, [&](int64_t row, uint32_t first, const char* scores, int n) {
        simd().choosing.offer(lists[row - task.rows.begin], reinterpret_cast<const float*>(scores),
                              n, first);
      });
      for (int64_t k = 0; k < task.rows.size() && of_segments.empty(); ++k)
        write(tasks.run_of(task, task.rows.begin + k), lists[k].ranks);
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
  void keep_true(Context& context, const Tasks& tasks, const Bytecode& code) const {
    struct Pair {
      uint32_t row, column;  // the row counts from the task's first
    };
    const SelectionJob& job = tasks.job;
    std::vector<std::vector<Pair>> found(tasks.count);
    std::vector<int64_t> starts(tasks.runs + 1);
    context.parallel_for(tasks.count, [&](int64_t number) {
      const Task task = tasks[number];
      std::vector<Pair>& pairs = found[number];
      for_each_piece(job, task, code, [&](int64_t row, uint32_t first, const char* flags, int n) {
        uint32_t places[kMaxPiece];
        const int count =
            simd().choosing.list_true(reinterpret_cast<const Bool*>(flags), n, places);
        pairs.resize(pairs.size() + count);
        std::transform(places, places + count, pairs.end() - count, [&](uint32_t place) {
          return Pair{uint32_t(row - task.rows.begin), first + place};
        });
        starts[tasks.run_of(task, row) + 1] += count;
      });
    });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    const int64_t total = starts.back();
    int64_t* coordinates = job.allocate(total);
    context.parallel_for(total > 0 ? tasks.count : 0, [&](int64_t number) {
      const Task task = tasks[number];
      int64_t next[kTaskRows];
      for (int64_t row = task.rows.begin; row < task.rows.end; ++row) {
        const int64_t run = tasks.run_of(task, row);
        next[row - task.rows.begin] = starts[run];
        int64_t rest = task.batch * job.rows() + row;
        for (int axis = job.space.rank() - 2; axis >= 0; --axis) {
          int64_t* line = coordinates + axis * total;
          std::fill(line + starts[run], line + starts[run + 1], rest % job.space[axis]);
          rest /= job.space[axis];
        }
      }
      int64_t* columns = coordinates + (job.space.rank() - 1) * total;
      for (const Pair& pair : found[number]) columns[next[pair.row]++] = pair.column;
    });
  }

  Selection selection_;
  std::shared_ptr<const Executable> scores_;
};

}  // namespace

std::unique_ptr<const SelectionExecutable> compile(const Selection& selection) {
  return std::make_unique<TiledSelection>(selection);
}

}  // namespace ortweld::cpu

#include "cpu/scatter.h"

#include "cpu/batch.h"
#include "cpu/indices.h"

namespace ortweld::cpu {
namespace {

constexpr int64_t kElementsPerTask = 1 << 15;
constexpr int64_t kColumnsPerLine = 16;

struct Task {
  Range rows, columns;
};

// Row ranges of about equal work. Sums keep their order, so a hub row can only be cut into columns.
std::vector<Task> balance(const ScatterJob& job) {
  const int64_t total = job.plan.count + job.rows;
  const int64_t share =
      greater(ceil_div(kElementsPerTask, greater<int64_t>(job.width, 8)), total / 512);
  const int64_t hub = greater(2 * share, total / 16);
  std::vector<Task> hubs, tasks;
  for (const auto [row, end] : split_rows(job.plan, job.rows, share)) {
    const int64_t work = job.plan.begin(end) - job.plan.begin(row) + end - row;
    const int64_t slices = work < hub ? 1 : work / share;
    const int64_t columns =
        ceil_div(ceil_div(job.width, slices), kColumnsPerLine) * kColumnsPerLine;
    for (int64_t column = 0; column < job.width; column += columns) {
      (slices > 1 ? hubs : tasks)
          .push_back({{row, end}, {column, lesser(job.width, column + columns)}});
    }
  }
  tasks.insert(tasks.begin(), hubs.begin(), hubs.end());  // the longest tasks start first
  return tasks;
}

// A gather's index in the order of the plan. In one pass, the index stays in cache.
IndexArray sort_index(Context& context, const ScatterJob& job) {
  require(is_plannable(0, job.messages.source_rows), "the source has too many rows");
  int32_t* sorted = context.scratch_array<int32_t>(job.plan.count);
  parallel_ranges(context, job.plan.count, kElementsPerTask / 2, [&](Range slots) {
    visit_index(job.messages.index, [=, plan = job.plan](const auto* index) {
      for (int64_t slot = slots.begin; slot < slots.end; ++slot)
        sorted[slot] = int32_t(index[plan.position(int32_t(slot))]);
    });
  });
  return {sorted, false};
}

// A gather's index has an entry for each slot.
void accumulate(const ScatterJob& job, const Totals& totals, const Batch& batch,
                const int64_t* rows) {
  const Messages& messages = job.messages;
  const int64_t size = size_of(job.type);
  const auto by_position = [&](const void* data, int64_t stride) -> TableRows {
    const char* table = static_cast<const char*>(data);
    if (!batch.is_in_order) return {table, batch.positions, stride * size};
    return {table + batch.first_slot * stride * size, kCounting.data(), stride * size};
  };
  Updates updates{batch.size, rows};
  Batch::Numbers source_rows;
  if (messages.index.data != nullptr) {
    const RowIndex index{messages.index, messages.index_stride == 0 ? 1 : job.destinations.count};
    look_up_run(index, messages.source_rows, batch.first_slot, batch.size, source_rows);
    updates.source = {static_cast<const char*>(messages.source), source_rows,
                      messages.source_stride * size};
  } else {
    updates.source = by_position(messages.source, messages.source_stride);
  }
  if (messages.scale != nullptr) {
    updates.scales = by_position(messages.scale, messages.scale_stride);
    updates.head_width = messages.head_width;
  }
  simd().scatters.accumulate(job.reduction, job.type, messages.scale != nullptr)(totals, updates);
}

void reduce_rows(const ScatterJob& job, const Task& task) {
  const Scatter scatter{.type = job.type, .reset = job.reset, .divides = job.divide_by_count};
  const RowTarget target{job.output, job.rows, job.data, job.reset_value, job.data_is_scalar};
  const OwnedTotals totals(scatter, target, job.plan, job.width, task.rows, task.columns);
  for_each_batch(job.plan, task.rows,
                 [&](const Batch& batch) { accumulate(job, totals.get(), batch, batch.owners); });
  totals.finish();
}

// This and keep_last are only for the scatter ops, whose updates are neither gathered nor scaled.
template <class T>
void average_rows(const ScatterJob& job, const Task& task) {
  constexpr int kTile = 16;
  const T* source = static_cast<const T*>(job.messages.source);
  for (int64_t row = task.rows.begin; row < task.rows.end; ++row) {
    const int32_t first = job.plan.begin(row);
    const int32_t last = greater(first, job.plan.begin(row + 1));
    for (int64_t column = task.columns.begin; column < task.columns.end; column += kTile) {
      const int64_t n = lesser<int64_t>(kTile, task.columns.end - column);
      const int64_t at = row * job.width + column;
      typename Mean<T>::Total totals[kTile];
      for (int k = 0; k < n; ++k) totals[k] = Mean<T>::promote(job.datum<T>(at + k));
      for (int32_t slot = first; slot < last; ++slot) {
        const T* x = source + job.plan.position(slot) * job.width + column;
        for (int k = 0; k < n; ++k) totals[k] += Mean<T>::promote(widen(x[k]));
      }
      T* out = static_cast<T*>(job.output) + at;
      for (int k = 0; k < n; ++k) out[k] = Mean<T>::finish(totals[k], last - first);
    }
  }
}

void keep_last(const ScatterJob& job, const Task& task) {
  const int64_t size = size_of(job.type);
  const int64_t n = task.columns.size();
  const auto row_of = [&](const void* table, int64_t row) {
    return static_cast<const char*>(table) + (row * job.width + task.columns.begin) * size;
  };
  for (int64_t row = task.rows.begin; row < task.rows.end; ++row) {
    char* out = const_cast<char*>(row_of(job.output, row));
    const int32_t last = job.plan.begin(row + 1);
    if (job.plan.begin(row) < last) {
      memcpy(out, row_of(job.messages.source, job.plan.position(last - 1)), n * size);
    } else if (job.data_is_scalar) {
      simd().blocks.copy({static_cast<const char*>(job.data), job.type, 1, n, 0, 0}, out, 0);
    } else if (job.data != job.output) {
      memcpy(out, row_of(job.data, row), n * size);
    }
  }
}

void scatter_by_rows(Context& context, ScatterJob job) {
  bool is_in_order = false;
  if (job.plan.offsets == nullptr) {
    require_plannable(job.destinations.count, job.rows);
    int32_t* offsets = context.scratch_array<int32_t>(job.rows + 1);
    int32_t* order = context.scratch_array<int32_t>(job.destinations.count);
    is_in_order = group(context, job.destinations, job.rows, offsets, order);
    job.plan = {offsets, order, job.rows, int32_t(job.destinations.count)};
  }
  if (job.width == 0) return;
  if (job.messages.index.data != nullptr && job.messages.index_stride != 0 && !is_in_order)
    job.messages.index = sort_index(context, job);
  const std::vector<Task> tasks = balance(job);
  context.parallel_for(std::ssize(tasks), [&](int64_t k) {
    if (job.reduction == Reduction::none) return keep_last(job, tasks[k]);
    if (job.reduction != Reduction::mean) return reduce_rows(job, tasks[k]);
    visit_reducible(job.type, [&](auto tag) { average_rows<decltype(tag)>(job, tasks[k]); });
  });
}

// Applies these positions straight to the output.
void apply_in_order(const ScatterJob& job, Range positions) {
  const Totals totals{job.output, job.width, {0, job.rows}, {0, job.width}};
  for_each_batch(positions, [&](const Batch& batch) {
    Batch::Numbers rows;
    const int64_t first = batch.first_slot;
    simd().scatters.find_rows(job.destinations, {first, first + batch.size}, rows);
    accumulate(job, totals, batch, rows);
  });
}

// Positions that differ in a dimension other than the axis never meet, so threads split those.
void scatter_in_order(Context& context, Device& device, const ScatterJob& job) {
  const Destinations& to = job.destinations;
  check_indices(context, to);
  if (job.data != job.output || job.data_is_scalar) {
    const Layout layout{{job.rows * job.width}, {{job.data_is_scalar ? 0 : 1}}};
    device.copy(context, job.type, job.data, layout, job.output);
  }
  if (to.count == 0) return;

  const int last = to.rank - 1;
  const int64_t line = to.sizes[last], lines = to.count / line;
  const int64_t tasks =
      lesser<int64_t>(ceil_div(to.count * greater<int64_t>(job.width, 1), kElementsPerTask), 64);
  int64_t lines_per_task = lines, columns_per_task = line;
  if (last > 0 && to.row_strides[0] != 0) {
    lines_per_task = ceil_div(to.sizes[0], tasks) * (lines / to.sizes[0]);
  } else if (to.row_strides[last] != 0) {
    // Each task starts every line anew, which a shorter slice would not earn back.
    constexpr int64_t kLeastSlice = 128;
    const int64_t unit = ceil_div(kLeastSlice, greater<int64_t>(job.width, 1));
    columns_per_task = ceil_div(ceil_div(line, lesser<int64_t>(tasks, 16)), unit) * unit;
  }
  const int64_t slices = ceil_div(line, columns_per_task);
  context.parallel_for(ceil_div(lines, lines_per_task) * slices, [&](int64_t task) {
    const int64_t first = task / slices * lines_per_task;
    const int64_t end = lesser(lines, first + lines_per_task);
    if (slices == 1) return apply_in_order(job, {first * line, end * line});
    const int64_t column = task % slices * columns_per_task;
    const int64_t columns = lesser(columns_per_task, line - column);
    for (int64_t start = first * line + column; start < end * line; start += line)
      apply_in_order(job, {start, start + columns});
  });
}

// By a plan, updates are read out of order. For short ones that costs more than it does to add them
// on one thread, to a table that stays in cache.
bool streams_into_cache(const ScatterJob& job) {
  constexpr int64_t kShortRow = 128, kCacheBytes = 1 << 19;
  const int64_t bytes = job.width * size_of(job.type);
  return job.plan.offsets == nullptr && job.messages.index.data == nullptr && bytes < kShortRow &&
         job.rows * bytes <= kCacheBytes;
}

}  // namespace

OwnedTotals::OwnedTotals(const Scatter& scatter, const RowTarget& target, const Plan& plan,
                         int64_t width, Range rows, Range columns)
    : owned_{scatter, target, plan, width, {nullptr, width, rows, columns, true}} {
  if (is_narrow(scatter.type)) {
    staged_ = std::make_unique_for_overwrite<float[]>(rows.size() * columns.size());
    owned_.totals.data = staged_.get();
    owned_.totals.stride = columns.size();
  } else {
    const int64_t first = rows.begin * width + columns.begin;
    owned_.totals.data = static_cast<char*>(target.data) + first * size_of(scatter.type);
  }
  simd().scatters.start(owned_);
}

// Grouping costs a few nanoseconds a position and a row, which narrow rows, small jobs and sparse
// updates do not earn back.
bool prefers_plan(const Workload& work) {
  const int64_t bytes = work.width * size_of(work.type);
  if (bytes < 64 || work.count < work.rows / 2) return false;
  return work.has_plan || (work.count >= ceil_div(kElementsPerTask, work.width) &&
                           is_plannable(work.count, work.rows));
}

void scatter(Context& context, Device& device, const ScatterJob& job) {
  const Messages& messages = job.messages;
  if (messages.index.data != nullptr && job.destinations.count > 0) {
    const int64_t stored = messages.index_stride == 0 ? 1 : job.destinations.count;
    check_indices(context, messages.index, stored, messages.source_rows);
  }
  // Gathering is worth spreading over the threads, at any width, if the plan is already there.
  const bool gathers_by_plan =
      job.plan.offsets != nullptr && messages.index.data != nullptr && job.plan.count >= job.rows;
  const bool plan_pays = prefers_plan(job.workload()) && !streams_into_cache(job);
  if (job.needs_owner() || gathers_by_plan || plan_pays) {
    scatter_by_rows(context, job);
  } else {
    scatter_in_order(context, device, job);
  }
}

}  // namespace ortweld::cpu

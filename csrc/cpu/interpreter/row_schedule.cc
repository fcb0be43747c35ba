// Runs a stage: its positions are visited in order or by a plan, in tiles, on all threads.
#include "cpu/interpreter/row_schedule.h"

#include "cpu/batch.h"
#include "cpu/indices.h"
#include "cpu/interpreter/interpreter.h"
#include "cpu/interpreter/row_lowering.h"
#include "cpu/scatter.h"

namespace ortweld::cpu {
namespace {

// Twenty microseconds of work or more, which dwarfs the price of a task.
constexpr int64_t kCostPerTask = 1 << 17;
// What the threads compute before it is scattered. It should stay in their caches.
constexpr int64_t kBytesPerRound = 1 << 20;

// The rows that a batch's positions address in a tensor of `limit` rows, and kLookAhead more.
void look_up(const StageJob& job, const Addressing& at, int64_t limit, const Batch& batch,
             int64_t* rows) {
  const int n = batch.size + kLookAhead;
  if (at.access == Access::indexed) {
    const RowIndex& index = job.indices[at.index];
    if (batch.is_in_order || index.length == 1)
      return look_up_run(index, limit, batch.first_slot, batch.size, rows);
    return visit_index(index.entries, [&](const auto* entries) {
      std::transform(batch.positions, batch.positions + n, rows, [=](int64_t position) {
        const int64_t entry = entries[position];
        return entry + (entry >> 63 & limit);
      });
    });
  }
  if (at.access == Access::owner) {
    std::copy_n(batch.owners, n, rows);
    return;
  }
  if (at.access != Access::slot && !batch.is_in_order) {
    std::copy_n(batch.positions, n, rows);
  } else {
    std::iota(rows, rows + n, batch.first_slot);
  }
  if (at.access == Access::repeated) {
    for (int k = 0; k < n; ++k) rows[k] /= job.count / limit;
  } else if (at.access == Access::cyclic) {
    for (int k = 0; k < n; ++k) rows[k] %= limit;
  } else if (limit < job.count) {
    for (int k = 0; k < n; ++k) rows[k] = lesser(rows[k], limit - 1);
  }
}

// Whether the batch's rows lie in the tensor one after another, from its first slot on.
bool is_dense(const Addressing& at, int64_t rows, const StageJob& job, const Batch& batch) {
  if (at.access == Access::slot) return true;
  return at.access == Access::position && batch.is_in_order && rows == job.count;
}

struct CompiledStage : StageCode {
  std::vector<Store> stores;
  std::vector<Addressing> addressing;  // by source

  const Value& result(size_t store) const { return code.graph[code.graph.results[store]]; }
};

// One thread's share of a stage.
class RowTask final : Loader {
 public:
  RowTask(const CompiledStage& stage, const StageJob& job)
      : stage_(stage),
        job_(job),
        targets_(stage.stores.size()),
        is_looked_up_(job.sources.size()),
        interpreter_(stage.code, *this, int(lesser<int64_t>(stage.code.tile, job.count)),
                     job.sources.size() * kRowsPerSource * sizeof(int64_t)) {}

  // Makes the stores that do not scatter. For the others it calls scatter(k, first, n), once store
  // k has the messages of n of the batch's positions from `first` on.
  template <class Scatter>
  void run(const Batch& batch, Scatter&& scatter) {
    const std::vector<Store>& stores = stage_.stores;
    batch_ = &batch;
    std::ranges::fill(is_looked_up_, false);
    for (first_ = 0; first_ < batch.size; first_ += stage_.code.tile) {
      const int n = lesser(stage_.code.tile, batch.size - first_);
      for (size_t k = 0; k < stores.size(); ++k) {
        targets_[k] = nullptr;
        if (!is_dense(stores[k].at, job_.count, job_, batch)) continue;
        targets_[k] = target(k) + (batch.first_slot + first_) * stage_.result(k).row_bytes();
      }
      interpreter_.run(n, targets_);
      for (size_t k = 0; k < stores.size(); ++k) {
        if (stores[k].scatters()) {
          scatter(k, first_, n);
        } else if (targets_[k] == nullptr) {
          simd().tiles.place(target(k), messages(k), batch.positions + first_, n,
                             int(stage_.result(k).row_bytes()));
        }
      }
    }
  }

  const char* messages(size_t k) const { return interpreter_.result(k); }

  Updates updates(size_t k, const int64_t* rows, int n) {
    const ScatterCode& scatter = stage_.scatters.at(k);
    const TableRows result = interpreter_.table_rows(stage_.code.graph.results[k], n);
    if (!scatter.source) return {n, rows, result};
    const int64_t row_bytes = int64_t(scatter.width) * size_of(stage_.stores[k].type);
    return {n, rows, numbered_rows(*scatter.source, row_bytes), result,
            scatter.width / greater(scatter.heads, 1)};
  }

 private:
  static constexpr int kRowsPerSource = Batch::kCapacity + kLookAhead;

  char* target(size_t k) const { return static_cast<char*>(job_.targets[k].data); }

  TableRows locate(const Value& value, int, char*) override {
    const Load& load = *value.as<Load>();
    const RowSource& source = job_.sources[load.source];
    const char* table = static_cast<const char*>(source.data);
    const int64_t stride = int64_t(load.row_width) * value.element_bytes;
    if (value.is_uniform) return {table, nullptr, stride};
    if (!load.columns.empty() ||
        !is_dense(stage_.addressing[load.source], source.rows, job_, *batch_))
      return numbered_rows(load.source, stride);
    // A shuffle reads a whole tile and a little more, so the tensor's last rows are copied.
    const int64_t first = batch_->first_slot + first_;
    const int64_t bytes_after_tile = (job_.count - first - stage_.code.tile) * value.row_bytes();
    if (value.is_padded && bytes_after_tile < Shuffle::kWindowBytes)
      return numbered_rows(load.source, stride);
    return {table + first * stride, nullptr, stride};
  }

  TableRows numbered_rows(int source, int64_t stride) {
    int64_t* rows =
        reinterpret_cast<int64_t*>(interpreter_.extra_memory()) + source * kRowsPerSource;
    if (!is_looked_up_[source]) {
      look_up(job_, stage_.addressing[source], job_.sources[source].rows, *batch_, rows);
      is_looked_up_[source] = true;
    }
    return {static_cast<const char*>(job_.sources[source].data), rows + first_, stride};
  }

  const CompiledStage& stage_;
  const StageJob& job_;
  std::vector<char*> targets_;         // by store: where the tile's rows go, if they lie together
  std::vector<uint8_t> is_looked_up_;  // by source, for this batch
  const Batch* batch_ = nullptr;
  int first_ = 0;  // the tile's first position in the batch
  Interpreter interpreter_;
};

class RowExecutable : public StageExecutable {
 public:
  RowExecutable(const Stage& stage, Bf16Choice choice)
      : stage_{lower_stage(stage.body, choice), stage.body.stores},
        is_planned_(stage.walk != kInOrder) {
    stage_.addressing.resize(stage.sources.size());
    for (const RowInstruction& row : stage.body.instructions) {
      if (row.kind == Kind::load) stage_.addressing[row.number] = row.at;
    }
    int64_t cost = stage_.code.cost + 16;
    for (const Store& store : stage_.stores) cost += 2 * stage.body[store.value].size();
    // A task begins by filling a tile with each uniform value, so it should run several.
    const int64_t tile = stage_.code.tile;
    positions_per_task_ = greater(round_up(ceil_div(kCostPerTask, cost), tile), 4 * tile);
  }

  void run(Context& context, const StageJob& job) const override {
    for (const auto& [index, rows] : job.unchecked)
      check_indices(context, index.entries, index.length, rows);
    if (is_planned_) {
      const std::vector<Range> tasks = split_rows(job.plan, job.rows, positions_per_task_);
      context.parallel_for(std::ssize(tasks), [&](int64_t k) { run_owned_rows(job, tasks[k]); });
    } else if (!stage_.scatters.empty()) {
      scatter_in_rounds(context, job);
    } else {
      parallel_ranges(context, job.count, positions_per_task_, [&](Range positions) {
        RowTask task(stage_, job);
        for_each_batch(positions,
                       [&](const Batch& batch) { task.run(batch, [](size_t, int, int) {}); });
      });
    }
  }

 private:
  void run_owned_rows(const StageJob& job, Range rows) const {
    std::vector<std::optional<OwnedTotals>> totals(stage_.stores.size());
    for (const auto& [k, scatter] : stage_.scatters) {
      totals[k].emplace(stage_.stores[k].scatter, job.targets[k], job.plan, scatter.width, rows,
                        Range{0, scatter.width});
    }
    RowTask task(stage_, job);
    for_each_batch(job.plan, rows, [&](const Batch& batch) {
      task.run(batch, [&](size_t k, int first, int n) {
        stage_.scatters.at(k).loop(totals[k]->get(), task.updates(k, &batch.owners[first], n));
      });
    });
    for (const auto& [k, scatter] : stage_.scatters) totals[k]->finish();
  }

  // Without a plan, the order allows only one thread to each target. So all threads compute a
  // bounded number of messages, and then those are scattered.
  void scatter_in_rounds(Context& context, const StageJob& job) const {
    const auto row_bytes = [&](size_t k) { return stage_.result(k).row_bytes(); };
    int64_t bytes = 0;
    for (const auto& [k, scatter] : stage_.scatters) bytes += row_bytes(k);
    const int64_t round = lesser(job.count, ceil_div(kBytesPerRound, bytes));
    std::vector<char*> pending(stage_.stores.size());
    for (const auto& [k, scatter] : stage_.scatters)
      pending[k] = context.scratch_array<char>(round * row_bytes(k));
    for (int64_t start = 0; start < job.count; start += round) {
      const int64_t count = lesser(round, job.count - start);
      const auto place = [&](size_t k, int64_t position) {
        return pending[k] + (position - start) * row_bytes(k);
      };
      parallel_ranges(context, count, positions_per_task_, [&](Range range) {
        RowTask task(stage_, job);
        for_each_batch({start + range.begin, start + range.end}, [&](const Batch& batch) {
          task.run(batch, [&](size_t k, int first, int n) {
            memcpy(place(k, batch.first_slot + first), task.messages(k), n * row_bytes(k));
          });
        });
      });
      context.parallel_for(std::ssize(stage_.scatters), [&](int64_t task) {
        const size_t k = std::next(stage_.scatters.begin(), task)->first;
        const ScatterCode& scatter = stage_.scatters.at(k);
        const RowTarget& target = job.targets[k];
        const Totals totals{target.data, scatter.width, {0, target.rows}, {0, scatter.width}};
        for_each_batch({start, start + count}, [&](const Batch& batch) {
          Batch::Numbers rows;
          look_up(job, stage_.stores[k].at, target.rows, batch, rows);
          const TableRows messages{place(k, batch.first_slot), kCounting.data(), row_bytes(k)};
          scatter.loop(totals, {batch.size, rows, messages});
        });
      });
    }
  }

  CompiledStage stage_;
  bool is_planned_;
  int64_t positions_per_task_;
};

}  // namespace

std::unique_ptr<const StageExecutable> compile(const Stage& stage, Bf16Choice choice) {
  return std::make_unique<RowExecutable>(stage, choice);
}

}  // namespace ortweld::cpu

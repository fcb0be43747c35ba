// Runs a stage: its positions are visited in order or by a plan, in tiles, on all threads.
#include "cpu/interpreter/row_schedule.h"

#include <algorithm>
#include <numeric>

#include "cpu/indices.h"
#include "cpu/interpreter/interpreter.h"
#include "cpu/interpreter/row_lowering.h"

namespace ortweld::cpu {
namespace {

// Twenty microseconds of work or more, which dwarfs the price of a task.
constexpr int64_t kCostPerTask = 1 << 17;
// What the threads compute before it is scattered. It should stay in their caches.
constexpr int64_t kBytesPerRound = 1 << 20;

// Positions whose rows are looked up together, so that the loads overlap.
struct Batch {
  static constexpr int kCapacity = 512;

  int size = 0;
  int64_t first_slot = 0;  // without a plan, slots are the positions
  bool is_planned = false;
  int64_t positions[kCapacity];
  int64_t owners[kCapacity];  // with a plan
};

template <class Visit>
void for_each_batch(Range positions, Visit&& visit) {
  Batch batch;
  for (; positions.begin < positions.end; positions.begin += batch.size) {
    batch.size = int(lesser<int64_t>(Batch::kCapacity, positions.end - positions.begin));
    batch.first_slot = positions.begin;
    std::iota(batch.positions, batch.positions + batch.size, positions.begin);
    visit(batch);
  }
}

// Offsets that fall back, as only forged ones do, leave rows empty.
template <class Visit>
void for_each_batch(const Plan plan, Range rows, Visit&& visit) {
  Batch batch;
  batch.is_planned = true;
  int64_t row = rows.begin;
  for (int32_t slot = plan.begin(row), end = plan.begin(rows.end); slot < end; slot += batch.size) {
    const int n = batch.size = lesser(Batch::kCapacity, end - slot);
    batch.first_slot = slot;
    for (int k = 0; k < n; ++k) batch.positions[k] = plan.position(slot + k);
    // Marking where rows begin, and then filling in, needs no branch on their lengths.
    std::fill_n(batch.owners, n, row);
    for (int32_t next; (next = plan.begin(row + 1)) < slot + n;) {
      batch.owners[greater(next - slot, 0)] = ++row;
    }
    int64_t owner = 0;
    for (int k = 0; k < n; ++k) batch.owners[k] = owner = greater(owner, batch.owners[k]);
    visit(batch);
  }
}

// The rows that a batch's positions address in a tensor of `limit` rows.
void look_up(const StageJob& job, const Addressing& at, int64_t limit, const Batch& batch,
             int64_t* rows) {
  const int n = batch.size;
  const int64_t* positions = batch.positions;
  if (at.access == Access::owner) {
    std::copy_n(batch.owners, n, rows);
  } else if (at.access == Access::slot) {
    std::iota(rows, rows + n, batch.first_slot);
  } else if (at.access == Access::indexed) {
    const RowIndex& index = job.indices[at.index];
    const int64_t step = index.length == 1 ? 0 : 1;
    const bool is_run = step == 1 && !batch.is_planned;
    visit_index(index.entries, [=](const auto* entries) {
      const auto row = [=](int64_t entry) { return entry + (entry >> 63 & limit); };
      if (is_run) {
        std::transform(entries + positions[0], entries + positions[0] + n, rows, row);
      } else {
        for (int k = 0; k < n; ++k) rows[k] = row(entries[positions[k] * step]);
      }
    });
  } else if (at.access == Access::repeated) {
    for (int k = 0; k < n; ++k) rows[k] = positions[k] / (job.count / limit);
  } else if (at.access == Access::cyclic) {
    for (int k = 0; k < n; ++k) rows[k] = positions[k] % limit;
  } else {
    for (int k = 0; k < n; ++k) rows[k] = lesser(positions[k], limit - 1);
  }
}

// Whether the batch's rows lie in the tensor one after another, from its first slot on.
bool is_dense(const Addressing& at, int64_t rows, const StageJob& job, const Batch& batch) {
  if (at.access == Access::slot) return true;
  return at.access == Access::position && !batch.is_planned && rows == job.count;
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

  GatheredRows gathered_messages(size_t k) {
    const GatheredScatter& scatter = *stage_.gathered[k];
    const TableRows from = numbered_rows(scatter.source);
    return {from.table, from.rows, messages(k), greater(scatter.heads, 1)};
  }

 private:
  static constexpr int kRowsPerSource = Batch::kCapacity + kLookAhead;

  char* target(size_t k) const { return static_cast<char*>(job_.targets[k].data); }

  TableRows locate(const Value& value, int, char*) override {
    const Load& load = *value.as<Load>();
    const RowSource& source = job_.sources[load.source];
    const char* table = static_cast<const char*>(source.data);
    if (value.is_uniform) return {table, nullptr};
    if (!load.columns.empty() ||
        !is_dense(stage_.addressing[load.source], source.rows, job_, *batch_))
      return numbered_rows(load.source);
    // A shuffle reads a whole tile and a little more, so the tensor's last rows are copied.
    const int64_t first = batch_->first_slot + first_;
    const int64_t bytes_after_tile = (job_.count - first - stage_.code.tile) * value.row_bytes();
    if (value.is_padded && bytes_after_tile < Shuffle::kWindowBytes)
      return numbered_rows(load.source);
    return {table + first * value.row_bytes(), nullptr};
  }

  TableRows numbered_rows(int source) {
    int64_t* rows =
        reinterpret_cast<int64_t*>(interpreter_.extra_memory()) + source * kRowsPerSource;
    if (!is_looked_up_[source]) {
      look_up(job_, stage_.addressing[source], job_.sources[source].rows, *batch_, rows);
      std::fill_n(rows + batch_->size, kLookAhead, 0);
      is_looked_up_[source] = true;
    }
    return {static_cast<const char*>(job_.sources[source].data), rows + first_};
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
    for (size_t k = 0; k < stage_.stores.size(); ++k) {
      const Store& store = stage_.stores[k];
      const int width = stage.body[store.value].size();
      cost += 2 * width;
      if (!store.scatters()) continue;
      scatters_[k] = {simd().tiles.accumulate(store.scatter.reduction, store.scatter.type), width,
                      int64_t(width) * size_of(wide_type(store.type))};
    }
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
    } else if (!scatters_.empty()) {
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
  struct Accumulator {
    AccumulateLoop loop;
    int width;
    int64_t row_bytes;  // wide
  };

  void run_owned_rows(const StageJob& job, Range rows) const {
    // Totals lie in the target, unless that is narrow.
    std::vector<std::unique_ptr<char[]>> staged;
    std::vector<char*> totals(stage_.stores.size());
    const auto owned = [&](size_t k) {
      return OwnedRows{stage_.stores[k].scatter, job.targets[k], job.plan, rows,
                       scatters_.at(k).width,    totals[k]};
    };
    for (const auto& [k, scatter] : scatters_) {
      totals[k] = is_narrow(stage_.stores[k].type)
                      ? staged.emplace_back(new char[rows.size() * scatter.row_bytes]).get()
                      : static_cast<char*>(job.targets[k].data) + rows.begin * scatter.row_bytes;
      simd().tiles.start(owned(k));
    }
    RowTask task(stage_, job);
    for_each_batch(job.plan, rows, [&](const Batch& batch) {
      task.run(batch, [&](size_t k, int first, int n) {
        const int64_t* owners = batch.owners + first;
        const Accumulator& scatter = scatters_.at(k);
        if (const auto& gathered = stage_.gathered[k]) {
          gathered->loop(totals[k], rows.begin, owners, task.gathered_messages(k), n,
                         scatter.width);
        } else {
          scatter.loop(totals[k], rows.begin, owners, task.messages(k), n, scatter.width);
        }
      });
    });
    for (const auto& [k, scatter] : scatters_) simd().tiles.finish(owned(k));
  }

  // Without a plan, the order allows only one thread to each target. So all threads compute a
  // bounded number of messages, and then those are scattered.
  void scatter_in_rounds(Context& context, const StageJob& job) const {
    struct Pending {
      int64_t* rows;
      char* values;
    };
    int64_t bytes = 0;
    for (const auto& [k, scatter] : scatters_) bytes += scatter.row_bytes + sizeof(int64_t);
    const int64_t round = lesser(job.count, ceil_div(kBytesPerRound, bytes));
    std::vector<Pending> pending(stage_.stores.size());
    for (const auto& [k, scatter] : scatters_) {
      pending[k] = {context.scratch_array<int64_t>(round),
                    context.scratch_array<char>(round * scatter.row_bytes)};
    }
    for (int64_t start = 0; start < job.count; start += round) {
      const int count = int(lesser(round, job.count - start));
      parallel_ranges(context, count, positions_per_task_, [&](Range range) {
        RowTask task(stage_, job);
        for_each_batch({start + range.begin, start + range.end}, [&](const Batch& batch) {
          const int64_t place = batch.first_slot - start;
          for (const auto& [k, scatter] : scatters_)
            look_up(job, stage_.stores[k].at, job.targets[k].rows, batch, pending[k].rows + place);
          task.run(batch, [&](size_t k, int first, int n) {
            const int64_t row_bytes = scatters_.at(k).row_bytes;
            memcpy(pending[k].values + (place + first) * row_bytes, task.messages(k),
                   n * row_bytes);
          });
        });
      });
      context.parallel_for(std::ssize(scatters_), [&](int64_t task) {
        const auto& [k, scatter] = *std::next(scatters_.begin(), task);
        scatter.loop(job.targets[k].data, 0, pending[k].rows, pending[k].values, count,
                     scatter.width);
      });
    }
  }

  CompiledStage stage_;
  bool is_planned_;
  int64_t positions_per_task_;
  std::map<size_t, Accumulator> scatters_;  // by store
};

}  // namespace

std::unique_ptr<const StageExecutable> compile(const Stage& stage, Bf16Choice choice) {
  return std::make_unique<RowExecutable>(stage, choice);
}

}  // namespace ortweld::cpu

// Runs a stage: its positions are visited in order or by a plan, in tiles, on all threads.
#include "cpu/interpreter/row_schedule.h"

#include "cpu/batch.h"
#include "cpu/choosing.h"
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
  std::vector<int64_t> widths;         // by store
  std::vector<Addressing> addressing;  // by source
  std::optional<int> condition;

  int64_t row_bytes(size_t output) const {
    return code.graph[code.graph.results[output]].row_bytes();
  }
};

// One thread's share of a stage.
class RowTask final : TileIo {
 public:
  RowTask(const CompiledStage& stage, const StageJob& job)
      : stage_(stage),
        job_(job),
        targets_(stage.outputs.size()),
        is_looked_up_(job.sources.size()),
        interpreter_(stage.code, *this, int(lesser<int64_t>(stage.code.tile, job.count)),
                     job.sources.size() * sizeof(Batch::Numbers)) {}

  // Without a plan, the messages of output k wait in pending[k], from the first position on.
  void run_in_order(Range positions, std::span<char* const> pending = {}, int64_t first = 0) {
    for_each_batch(positions, [&](const Batch& batch) {
      run(batch, [&](size_t k, int64_t slot) {
        return pending[k] + (slot - first) * stage_.row_bytes(k);
      });
    });
  }

  void run_by_plan(Range rows) {
    totals_.resize(stage_.stores.size());
    for (size_t k = 0; k < totals_.size(); ++k) {
      const int64_t width = stage_.widths[k];
      if (!stage_.stores[k].scatters()) continue;
      totals_[k].emplace(stage_.stores[k].scatter, job_.targets[k], job_.plan, width, rows,
                         Range{0, width});
    }
    for_each_batch(job_.plan, rows, [&](const Batch& batch) {
      run(batch, [](size_t, int64_t) { return nullptr; });
    });
    for (const std::optional<OwnedTotals>& totals : totals_) {
      if (totals) totals->finish();
    }
  }

 private:
  template <class PlaceOfMessages>
  void run(const Batch& batch, PlaceOfMessages&& place_of_messages) {
    batch_ = &batch;
    std::ranges::fill(is_looked_up_, false);
    for (first_ = 0; first_ < batch.size; first_ += stage_.code.tile) {
      // A scan's tile goes through all its iterations while its state is in the cache.
      for (iteration_ = 0; iteration_ < job_.iterations; ++iteration_) {
        if (may_stop()) break;
        run_tile(place_of_messages);
      }
    }
  }

  bool may_stop() const {
    if (!stage_.condition || (job_.iterations - iteration_) % 2 != 0) return false;
    return table_of(*stage_.condition)[batch_->first_slot + first_] == 0;
  }

  template <class PlaceOfMessages>
  void run_tile(PlaceOfMessages&& place_of_messages) {
    const int64_t slot = batch_->first_slot + first_;
    for (size_t k = 0; k < targets_.size(); ++k) {
      const size_t store = stage_.outputs[k].store;
      if (stage_.stores[store].scatters()) {
        targets_[k] = place_of_messages(k, slot);
      } else if (is_dense(stage_.stores[store].at, job_.count, job_, *batch_)) {
        targets_[k] = target(store) + slot * stage_.row_bytes(k);
      } else {
        targets_[k] = nullptr;
      }
    }
    interpreter_.run(lesser(stage_.code.tile, batch_->size - first_), targets_.data());
  }

  template <class T>
  T* moved(T* data, size_t tensor) const {
    return job_.motions.empty() ? data : job_.motions[tensor].at(data, iteration_);
  }

  const char* table_of(int source) const {
    return moved(static_cast<const char*>(job_.sources[source].data), source);
  }

  char* target(size_t store) const {
    return moved(static_cast<char*>(job_.targets[store].data), job_.sources.size() + store);
  }

  void take(int k, const TableRows& values, int n) override {
    const OutputCode& output = stage_.outputs[k];
    const DType type = stage_.stores[output.store].type;
    if (!stage_.stores[output.store].scatters()) {
      const Totals all{
          target(output.store), output.columns.size(), {0, job_.count}, output.columns};
      return output.loop(all, {n, batch_->positions + first_, values});
    }
    Totals totals = totals_[output.store]->get();
    totals.data = static_cast<char*>(totals.data) + output.columns.begin * size_of(wide_type(type));
    totals.columns = {0, output.columns.size()};
    const int64_t* rows = batch_->owners + first_;
    if (!output.source) return output.loop(totals, {n, rows, values});
    const TableRows source = numbered_rows(*output.source, output.columns.size() * size_of(type));
    output.loop(totals, {n, rows, source, values, output.head_width});
  }

  TableRows locate(const Value& value, int, char*) override {
    const Load& load = *value.as<Load>();
    const RowSource& source = job_.sources[load.source];
    const char* table = table_of(load.source);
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

  void sample(const Sample& sample, int points, const float* x, const float* y, int n,
              float* out) override {
    const Images& images = job_.images[sample.images];
    const float* firsts[Batch::kCapacity];
    Range shared{0, 0};  // the positions that have the last one's image
    for (int k = 0; k < n; ++k) {
      const int64_t position =
          batch_->is_in_order ? batch_->first_slot + first_ + k : batch_->positions[first_ + k];
      if (position >= shared.begin && position < shared.end) {
        firsts[k] = firsts[k - 1];
        continue;
      }
      firsts[k] = images.at(position);
      shared = {position, (position / images.repeats + 1) * images.repeats};
    }
    simd().choosing.sample({sample.mode, &images, firsts, x, y, n, points, sample.channels, out});
  }

  RowSource table(int source) const override {
    return {table_of(source), job_.sources[source].rows};
  }

  TableRows numbered_rows(int source, int64_t stride) {
    int64_t* rows = reinterpret_cast<Batch::Numbers*>(interpreter_.extra_memory())[source];
    if (!is_looked_up_[source]) {
      look_up(job_, stage_.addressing[source], job_.sources[source].rows, *batch_, rows);
      is_looked_up_[source] = true;
    }
    return {table_of(source), rows + first_, stride};
  }

  const CompiledStage& stage_;
  const StageJob& job_;
  std::vector<char*> targets_;  // by output: where the tile's rows go, if they lie together
  std::vector<std::optional<OwnedTotals>> totals_;  // by store
  std::vector<uint8_t> is_looked_up_;               // by source, for this batch
  const Batch* batch_ = nullptr;
  int first_ = 0;  // the tile's first position in the batch
  int64_t iteration_ = 0;
  Interpreter interpreter_;
};

class RowExecutable : public StageExecutable {
 public:
  RowExecutable(const Stage& stage, Bf16Choice choice)
      : stage_{lower_stage(stage.body, choice), stage.body.stores},
        is_planned_(stage.walk != kInOrder) {
    stage_.condition = stage.condition;
    stage_.addressing.resize(stage.sources.size());
    for (const RowInstruction& row : stage.body.instructions) {
      if (row.kind == Kind::load) stage_.addressing[row.number] = row.at;
    }
    int64_t cost = stage_.code.cost + 16;
    for (const Store& store : stage_.stores) {
      stage_.widths.push_back(stage.body[store.value].size());
      cost += 2 * stage_.widths.back();
    }
    for (size_t k = 0; k < stage_.outputs.size(); ++k) {
      if (stage_.stores[stage_.outputs[k].store].scatters()) scatters_.push_back(k);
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
      context.parallel_for(std::ssize(tasks),
                           [&](int64_t k) { RowTask(stage_, job).run_by_plan(tasks[k]); });
    } else if (!scatters_.empty()) {
      scatter_in_rounds(context, job);
    } else {
      const int64_t grain =
          round_up(ceil_div(positions_per_task_, job.iterations), stage_.code.tile);
      parallel_ranges(context, job.count, grain,
                      [&](Range positions) { RowTask(stage_, job).run_in_order(positions); });
    }
  }

 private:
  // Without a plan, the order allows only one thread to each target. So all threads compute a
  // bounded number of messages, and then those are scattered.
  void scatter_in_rounds(Context& context, const StageJob& job) const {
    int64_t bytes = 0;
    for (size_t k : scatters_) bytes += stage_.row_bytes(k);
    const int64_t round = lesser(job.count, ceil_div(kBytesPerRound, bytes));
    std::vector<char*> pending(stage_.outputs.size());
    for (size_t k : scatters_)
      pending[k] = context.scratch_array<char>(round * stage_.row_bytes(k));
    for (int64_t start = 0; start < job.count; start += round) {
      const int64_t count = lesser(round, job.count - start);
      parallel_ranges(context, count, positions_per_task_, [&](Range range) {
        RowTask(stage_, job).run_in_order({start + range.begin, start + range.end}, pending, start);
      });
      context.parallel_for(std::ssize(scatters_), [&](int64_t task) {
        apply_messages(job, scatters_[task], pending[scatters_[task]], {start, start + count});
      });
    }
  }

  void apply_messages(const StageJob& job, size_t k, const char* messages, Range positions) const {
    const OutputCode& output = stage_.outputs[k];
    const RowTarget& target = job.targets[output.store];
    const Totals totals{target.data, output.columns.size(), {0, target.rows}, output.columns};
    for_each_batch(positions, [&](const Batch& batch) {
      Batch::Numbers rows;
      look_up(job, stage_.stores[output.store].at, target.rows, batch, rows);
      output.loop(totals, {batch.size, rows, {messages, kCounting.data(), stage_.row_bytes(k)}});
      messages += batch.size * stage_.row_bytes(k);
    });
  }

  CompiledStage stage_;
  bool is_planned_;
  int64_t positions_per_task_;
  std::vector<size_t> scatters_;  // the outputs that scatter
};

}  // namespace

std::unique_ptr<const StageExecutable> compile(const Stage& stage, Bf16Choice choice) {
  return std::make_unique<RowExecutable>(stage, choice);
}

}  // namespace ortweld::cpu

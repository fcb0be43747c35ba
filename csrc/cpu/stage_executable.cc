// Spreads a stage's positions over the thread pool.
#include "cpu/stage_executable.h"

#include <algorithm>
#include <numeric>

#include "cpu/indices.h"
#include "cpu/tile_machine.h"

namespace ortweld::cpu {
namespace {

// Twenty microseconds of work or more, which dwarfs the price of a task.
constexpr int64_t kCostPerTask = 1 << 17;
// What the threads compute before it is scattered. It should stay in their caches.
constexpr int64_t kBytesPerRound = 1 << 20;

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
    std::partial_sum(batch.owners, batch.owners + n, batch.owners, std::ranges::max);
    visit(batch);
  }
}

class TiledStage : public StageExecutable {
 public:
  TiledStage(const Stage& stage, Bf16Choice choice)
      : routine_(stage, choice),
        stores_(routine_.body.stores),
        is_planned_(stage.walk != kInOrder),
        positions_per_task_(whole_tiles(ceil_div(kCostPerTask, routine_.cost + 16))) {
    for (size_t k = 0; k < stores_.size(); ++k) {
      const Scatter& scatter = stores_[k].scatter;
      accumulate_.push_back(simd().tiles.accumulate(scatter.reduction, scatter.type));
      if (stores_[k].scatters()) scatters_.push_back(k);
    }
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
        TileMachine machine(routine_, job);
        for_each_batch(positions, [&](const Batch& batch) { machine.run(batch, nullptr); });
      });
    }
  }

 private:
  // A task begins by filling a tile with each uniform value, so it should run several.
  int64_t whole_tiles(int64_t positions) const {
    return greater<int64_t>(ceil_div(positions, routine_.tile), 4) * routine_.tile;
  }

  const TileRoutine::Value& value_of(size_t store) const {
    return routine_.values[stores_[store].value];
  }

  void run_owned_rows(const StageJob& job, Range rows) const {
    // Totals lie in the target, unless that is narrow.
    std::vector<std::unique_ptr<char[]>> staged;
    std::vector<char*> totals(stores_.size());
    const auto owned = [&](size_t k) {
      return OwnedRows{stores_[k].scatter, job.targets[k], job.plan, rows,
                       value_of(k).width,  totals[k]};
    };
    for (size_t k : scatters_) {
      const int64_t bytes = value_of(k).bytes;
      totals[k] = is_narrow(stores_[k].type)
                      ? staged.emplace_back(new char[(rows.end - rows.begin) * bytes]).get()
                      : static_cast<char*>(job.targets[k].data) + rows.begin * bytes;
      simd().tiles.start(owned(k));
    }
    TileMachine machine(routine_, job);
    for_each_batch(job.plan, rows, [&](const Batch& batch) {
      machine.run(batch, [&](size_t k, int first, int n) {
        const int64_t* owners = batch.owners + first;
        const int width = value_of(k).width;
        if (const auto& shortcut = routine_.shortcuts[k]) {
          shortcut->loop(totals[k], rows.begin, owners, machine.gathered(*shortcut, first), n,
                         width);
        } else {
          accumulate_[k](totals[k], rows.begin, owners, machine.rows_in_hand(k), n, width);
        }
      });
    });
    for (size_t k : scatters_) simd().tiles.finish(owned(k));
  }

  // Without a plan, the order allows only one thread to each target. So all threads compute a
  // bounded number of messages, and then those are scattered.
  void scatter_in_rounds(Context& context, const StageJob& job) const {
    struct Pending {
      int64_t* rows;
      char* values;
    };
    int64_t bytes = 0;
    for (size_t k : scatters_) bytes += value_of(k).bytes + sizeof(int64_t);
    const int64_t round = lesser(job.count, ceil_div(kBytesPerRound, bytes));
    std::vector<Pending> pending(stores_.size());
    for (size_t k : scatters_) {
      pending[k] = {context.scratch_array<int64_t>(round),
                    context.scratch_array<char>(round * value_of(k).bytes)};
    }
    for (int64_t start = 0; start < job.count; start += round) {
      const int count = int(lesser(round, job.count - start));
      parallel_ranges(context, count, positions_per_task_, [&](Range range) {
        TileMachine machine(routine_, job);
        for_each_batch({start + range.begin, start + range.end}, [&](const Batch& batch) {
          const int64_t place = batch.first_slot - start;
          for (size_t k : scatters_)
            look_up(job, stores_[k].at, job.targets[k].rows, batch, pending[k].rows + place);
          machine.run(batch, [&](size_t k, int first, int n) {
            const int64_t row_bytes = value_of(k).bytes;
            memcpy(pending[k].values + (place + first) * row_bytes, machine.rows_in_hand(k),
                   n * row_bytes);
          });
        });
      });
      context.parallel_for(std::ssize(scatters_), [&](int64_t task) {
        const size_t k = scatters_[task];
        accumulate_[k](job.targets[k].data, 0, pending[k].rows, pending[k].values, count,
                       value_of(k).width);
      });
    }
  }

  TileRoutine routine_;
  std::span<const Store> stores_;
  bool is_planned_;
  int64_t positions_per_task_;
  std::vector<size_t> scatters_;            // the stores that scatter
  std::vector<AccumulateLoop> accumulate_;  // by store
};

}  // namespace

std::unique_ptr<const StageExecutable> compile(const Stage& stage, Bf16Choice choice) {
  return std::make_unique<TiledStage>(stage, choice);
}

}  // namespace ortweld::cpu

// Spreads a program's passes over the thread pool.
#include "cpu/executable.h"

#include <mutex>

#include "cpu/machine.h"

namespace ortweld::cpu {
namespace {

// Fixed, because it is part of a reduction's order.
constexpr int64_t kElementsPerReductionTask = 64 * kBlock;

constexpr int64_t kStreamedBlock = 1 << 20;

// From benchmarks/strategies.py.
constexpr StrategyChoice kStrategies[] = {{45, Strategy::compact}, {0, Strategy::vote}};

// Calls visitor(Folder{}) for a reduce instruction.
template <class Visitor>
uint64_t visit_folder(const Instruction& reduction, Visitor&& visitor) {
  return visit_type(reduction.type, [&](auto tag) {
    using T = Wide<decltype(tag)>;
    return reduction.fold == Fold::sum    ? visitor(Folder<Fold::sum, T>{})
           : reduction.fold == Fold::mean ? visitor(Folder<Fold::mean, T>{})
           : reduction.fold == Fold::max  ? visitor(Folder<Fold::max, T>{})
                                          : visitor(Folder<Fold::min, T>{});
  });
}

template <class AfterBlock>
void run_blocks(const Sweep& sweep, Range range, AfterBlock&& after_block) {
  Machine machine(sweep, int(lesser<int64_t>(kBlock, range.end - range.begin)));
  const int64_t block = sweep.streams() ? kStreamedBlock : kBlock;
  for (int64_t start = range.begin; start < range.end; start += block) {
    const int n = int(lesser(block, range.end - start));
    machine.run_block(start, n);
    after_block(machine, n);
  }
}

uint64_t run_reduction(Context& context, const Sweep& sweep, int64_t count) {
  const Instruction& reduction = sweep.routine.program[sweep.routine.pass.reduction];
  const FoldLoop fold = simd().elementwise.fold(reduction.fold, reduction.type);
  return visit_folder(reduction, [&]<class F>(F) -> uint64_t {
    std::vector<typename F::Total> totals(ceil_div(count, kElementsPerReductionTask));
    parallel_ranges(context, count, kElementsPerReductionTask, [&](Range range) {
      typename F::Total total = F::identity();
      run_blocks(sweep, range, [&](const Machine& machine, int n) {
        fold(&total, machine.value(reduction.operands[0]), n);
      });
      totals[range.begin / kElementsPerReductionTask] = total;
    });
    typename F::Total total = F::identity();
    for (auto part : totals) total = F::combine(total, part);
    const auto result = F::finish(total, count);
    return bit_cast<BitsOf<decltype(F::identity())>>(result);
  });
}

class VectorProgram : public Executable {
 public:
  explicit VectorProgram(const Program& program) : Executable(program), passes_(schedule(program)) {
    int cost = 4;
    for (const Instruction& instruction : program.instructions) cost += instruction.cost();
    // Ten microseconds of work or more, which dwarfs the price of a task.
    elements_per_task_ = greater(512 / cost, 16) * kBlock;
  }

  void run(Context& context, const Launch& launch) const override {
    std::vector<bool> is_scalar;
    for (const Tensor& input : launch.inputs) is_scalar.push_back(input.shape.count() == 1);
    const Routines& routines = routines_for(is_scalar);
    std::vector<uint64_t> reduced(passes_.size() > 1 ? program.size() : 0);
    for (size_t k = 0; k < passes_.size(); ++k) {
      const Layout layout = launch.layout(k, passes_[k].inputs);
      Sweep sweep{routines[k], launch, layout, {}, reduced};
      const int64_t count = launch.space(k).count();
      for (int input : passes_[k].inputs)
        sweep.dense[input] = launch.inputs[input].shape.count() == count;
      if (passes_[k].reduction >= 0) {
        reduced[passes_[k].reduction] = run_reduction(context, sweep, count);
      } else {
        parallel_ranges(context, count, elements_per_task_,
                        [&](Range range) { run_blocks(sweep, range, [](const Machine&, int) {}); });
      }
    }
  }

  const Routines& routines_for(const std::vector<bool>& is_scalar) const {
    const std::lock_guard lock(mutex_);
    return routines_.try_emplace(is_scalar, program, passes_, is_scalar).first->second;
  }

 private:
  std::vector<Pass> passes_;
  int64_t elements_per_task_;
  mutable std::mutex mutex_;
  mutable std::map<std::vector<bool>, Routines> routines_;
};

// A model's layers repeat the same few programs. Shared, they stay in the processor's cache while
// the weights stream through it.
class LivePrograms {
 public:
  std::shared_ptr<const Executable> find_or_make(const Program& program) {
    const std::lock_guard lock(mutex_);
    if (programs_.size() >= next_sweep_) {
      std::erase_if(programs_, [](const auto& entry) { return entry.second.expired(); });
      next_sweep_ = 2 * programs_.size() + 16;
    }
    std::weak_ptr<const Executable>& known = programs_[program];
    std::shared_ptr<const Executable> executable = known.lock();
    if (!executable) known = executable = std::make_shared<VectorProgram>(program);
    return executable;
  }

 private:
  std::mutex mutex_;
  std::map<Program, std::weak_ptr<const Executable>> programs_;
  size_t next_sweep_ = 0;
};

}  // namespace

std::shared_ptr<const Executable> compile(const Program& program) {
  static auto& live = *new LivePrograms;  // a run may still compile while the process exits
  return live.find_or_make(program.resolve(kStrategies));
}

const Routine& routine_of(const Executable& compiled, const std::vector<bool>& is_scalar_input) {
  return static_cast<const VectorProgram&>(compiled).routines_for(is_scalar_input)[0];
}

void run_on_blocks(const Routine& routine, std::span<const Block> inputs, int64_t rows,
                   int64_t columns, void* out) {
  // Tiles are many and small, so these keep their memory.
  thread_local std::vector<Tensor> tensors;
  thread_local Layout layout;
  const std::vector<int>& read = routine.pass.inputs;
  tensors.resize(inputs.size());
  layout.sizes = {rows, columns};
  if (layout.strides.size() < read.size()) layout.strides.resize(read.size());
  const Tensor output{out};
  const Launch launch{tensors, {&output, 1}, {}};
  Sweep sweep{routine, launch, layout, {}, {}};
  for (size_t k = 0; k < read.size(); ++k) {
    const Block& block = inputs[read[k]];
    tensors[read[k]] = {const_cast<char*>(block.data), block.type};
    layout.strides[k] = {block.row_stride, block.column_stride};
    sweep.dense[read[k]] = block.column_stride == 1 && (block.row_stride == columns || rows == 1);
  }
  run_blocks(sweep, {0, rows * columns}, [](const Machine&, int) {});
}

}  // namespace ortweld::cpu

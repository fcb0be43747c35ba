// Runs a flat program: each pass goes through its elements in blocks, on all threads.
#include "cpu/interpreter/flat_schedule.h"

#include <algorithm>
#include <mutex>

#include "core/live_objects.h"
#include "cpu/interpreter/interpreter.h"
#include "cpu/strided.h"

namespace ortweld::cpu {
namespace {

// Fixed, because it is part of a reduction's order.
constexpr int64_t kElementsPerReductionTask = 64 * kBlock;

constexpr int64_t kStreamedBlock = 1 << 20;

// From this cost on, memory would lie idle while a block is computed.
constexpr int kHeavyCost = 12;

// From benchmarks/strategies.py.
constexpr StrategyChoice kStrategies[] = {{45, Strategy::compact}, {0, Strategy::vote}};

// The sources are the program's inputs, and then the result of each reduction.
Graph lower_pass(const Program& program, const Pass& pass,
                 const std::vector<bool>& is_scalar_input) {
  Graph graph;
  std::vector<int> ids;
  int next_source = int(program.input_types.size());
  for (const Instruction& instruction : program.instructions) {
    const DType type = instruction.type;
    if (instruction.kind == Kind::input) {
      const int input = instruction.number;
      ids.push_back(graph.widen(graph.load({input, 1}, type, is_scalar_input[input])));
    } else if (instruction.kind == Kind::reduce) {
      ids.push_back(graph.load({next_source++, 1}, wide_type(type), true));
    } else if (instruction.kind == Kind::constant) {
      ids.push_back(graph.constant(type, instruction.bits));
    } else {
      std::vector<int> operands;
      for (int operand : instruction.operands) operands.push_back(ids[operand]);
      ids.push_back(
          graph.elementwise(instruction, program[instruction.operands[0]].type, operands));
      if (instruction.has_sides()) graph[ids.back()].as<Select>()->strategy = instruction.strategy;
    }
  }
  for (int id : pass.results)
    graph.output(pass.reduction < 0 ? graph.narrow(ids[id], program[id].type) : ids[id]);
  return graph;
}

struct Source {
  const void* data;
  const Strides* strides = nullptr;  // if it is broadcast
};

// What all threads share during one pass.
struct FlatJob {
  const Bytecode& code;
  const Shape& sizes;
  std::span<const Source> sources;
  std::span<const Tensor> outputs;
  ReduceLoop fold = nullptr;  // for a reduction, which has no outputs

  // One step from dense inputs to the output, or none to a reduction, needs no buffer and so no
  // blocks.
  bool streams() const {
    if (code.graph.results.size() != 1) return false;
    const int result = code.graph[code.graph.results[0]].operands[0];
    return (!fold || code.graph[result].as<Load>()) && needs_no_buffer(code.steps, result);
  }

  bool needs_no_buffer(std::span<const int> steps, int result) const {
    const Graph& graph = code.graph;
    const auto fills_tile = [&](int id) { return graph[id].fills_tile; };
    const auto is_in_place = [&](int id) {
      const Value& value = graph[id];
      if (const Load* load = value.as<Load>()) return !sources[load->source].strides;
      if (id != result) return value.as<Output>() != nullptr;
      const Select* select = value.as<Select>();
      if (!select || !select->strategy) return std::ranges::none_of(value.operands, fills_tile);
      const auto is_direct = [&](Which side) {
        return needs_no_buffer(select->sides[side].steps, value.operands[1 + side]);
      };
      return graph[value.operands[0]].is_uniform && std::ranges::all_of(kBothSides, is_direct);
    };
    return !graph[result].is_uniform && std::ranges::all_of(steps, is_in_place);
  }
};

class FlatTask final : TileIo {
 public:
  explicit FlatTask(const FlatJob& job)
      : job_(job), streams_(job.streams()), prefetches_(!streams_ && job.code.cost >= kHeavyCost) {}

  // A reduction is folded into `total`.
  void run(Range range, void* total = nullptr) {
    total_ = total;
    const Graph& graph = job_.code.graph;
    Interpreter interpreter(job_.code, *this, int(lesser<int64_t>(kBlock, range.size())),
                            kBlock * sizeof(double));
    repeated_.elements = interpreter.extra_memory();
    thread_local std::vector<char*> kept_targets;
    kept_targets.assign(graph.results.size(), nullptr);
    const std::span<char*> targets(kept_targets.data(), job_.outputs.size());
    const int64_t block = streams_ ? kStreamedBlock : kBlock;
    for (start_ = range.begin; start_ < range.end; start_ += block) {
      const int n = int(lesser(block, range.end - start_));
      const auto size = [&](size_t k) { return graph[graph.results[k]].element_bytes; };
      for (size_t k = 0; k < targets.size(); ++k)
        targets[k] = static_cast<char*>(job_.outputs[k].data) + start_ * size(k);
      interpreter.run(n, targets.data());
      for (size_t k = 0; k < targets.size(); ++k) prefetch_after(targets[k], n * size(k));
    }
  }

 private:
  void take(int, const TableRows& elements, int n) override {
    job_.fold(total_, elements.table, n);
  }

  TableRows locate(const Value& load, int n, char* spare) override {
    const Source& source = job_.sources[load.as<Load>()->source];
    const char* data = static_cast<const char*>(source.data);
    if (load.is_uniform) return {data, nullptr};
    if (source.strides == nullptr) {
      data += start_ * load.element_bytes;
      prefetch_after(data, n * load.element_bytes);
      return {data, nullptr};
    }
    const std::optional<int64_t> pattern = pattern_of(*source.strides, n);
    if (pattern && (repeated_.load == nullptr || repeated_.load == &load)) {
      if (repeated_.load && repeated_.pattern == *pattern) return {repeated_.elements, nullptr};
      repeated_.load = &load;
      repeated_.pattern = *pattern;
      spare = repeated_.elements;
    }
    copy_strided(load.type, data, job_.sizes, *source.strides, {start_, start_ + n}, spare);
    return {spare, nullptr};
  }

  // For an input that is one value to each line, or one line for all: a number that is the same for
  // blocks that read the same elements.
  std::optional<int64_t> pattern_of(const Strides& strides, int n) const {
    const int64_t length = job_.sizes.back();
    const int64_t column = start_ % length;
    if (strides.back() == 0 && column + n <= length) return start_ / length;
    if (strides.size() == 2 && strides[0] == 0) return column;
    return std::nullopt;
  }

  // Has the next block arrive while this one is computed.
  void prefetch_after(const char* block, int bytes) const {
    if (!prefetches_) return;
    for (int k = bytes; k < 2 * bytes; k += 64) __builtin_prefetch(block + k, 0, 2);
  }

  const FlatJob& job_;
  bool streams_, prefetches_;
  int64_t start_ = 0;
  void* total_ = nullptr;
  // The last block of one broadcast input, which the next block often repeats. Only a task's last
  // block is shorter.
  struct {
    const Value* load = nullptr;
    int64_t pattern;
    char* elements;
  } repeated_;
};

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

uint64_t run_reduction(Context& context, FlatJob job, const Instruction& reduction, int64_t count) {
  job.fold = simd().elementwise.fold(reduction.fold, reduction.type);
  return visit_folder(reduction, [&]<class F>(F) -> uint64_t {
    std::vector<typename F::Total> totals(ceil_div(count, kElementsPerReductionTask));
    parallel_ranges(context, count, kElementsPerReductionTask, [&](Range range) {
      typename F::Total total = F::identity();
      FlatTask(job).run(range, &total);
      totals[range.begin / kElementsPerReductionTask] = total;
    });
    typename F::Total total = F::identity();
    for (auto part : totals) total = F::combine(total, part);
    const auto result = F::finish(total, count);
    return bit_cast<BitsOf<decltype(F::identity())>>(result);
  });
}

class FlatExecutable : public Executable {
 public:
  explicit FlatExecutable(const Program& program)
      : Executable(program), passes_(schedule(program)) {
    int cost = 4;
    for (const Instruction& instruction : program.instructions) cost += instruction.cost();
    // Ten microseconds of work or more, which dwarfs the price of a task.
    elements_per_task_ = greater(512 / cost, 16) * kBlock;
  }

  void run(Context& context, const Launch& launch) const override {
    std::vector<bool> is_scalar;
    std::vector<Source> sources;
    sources.reserve(launch.inputs.size() + passes_.size());
    for (const Tensor& input : launch.inputs) {
      is_scalar.push_back(input.shape.count() == 1);
      sources.push_back({input.data});
    }
    const std::vector<Bytecode>& codes = codes_for(is_scalar, kBlock);
    std::vector<uint64_t> reduced(passes_.size() - 1);
    for (const uint64_t& bits : reduced) sources.push_back({&bits});

    for (size_t k = 0; k < passes_.size(); ++k) {
      const Pass& pass = passes_[k];
      const Layout layout = launch.layout(k, pass.inputs);
      const int64_t count = launch.space(k).count();
      for (size_t j = 0; j < pass.inputs.size(); ++j) {
        const bool is_dense = launch.inputs[pass.inputs[j]].shape.count() == count;
        sources[pass.inputs[j]].strides = is_dense ? nullptr : &layout.strides[j];
      }
      FlatJob job{codes[k], layout.sizes, sources, {}};
      if (pass.reduction >= 0) {
        reduced[k] = run_reduction(context, job, program[pass.reduction], count);
      } else {
        job.outputs = launch.outputs;
        parallel_ranges(context, count, elements_per_task_,
                        [&](Range range) { FlatTask(job).run(range); });
      }
    }
  }

  // One for each pass, for inputs of which these have one element.
  const std::vector<Bytecode>& codes_for(const std::vector<bool>& is_scalar, int tile) const {
    const std::lock_guard lock(mutex_);
    auto& compiled = codes_[tile];
    if (const auto known = compiled.find(is_scalar); known != compiled.end()) return known->second;
    std::vector<Bytecode> codes;
    for (const Pass& pass : passes_)
      codes.push_back(compile(lower_pass(program, pass, is_scalar), tile));
    return compiled[is_scalar] = std::move(codes);
  }

 private:
  std::vector<Pass> passes_;
  int64_t elements_per_task_;
  mutable std::mutex mutex_;
  mutable std::map<int, std::map<std::vector<bool>, std::vector<Bytecode>>> codes_;
};

}  // namespace

std::shared_ptr<const Executable> compile(const Program& program) {
  const Program resolved = program.resolve(kStrategies);
  return LiveObjects<Program, const Executable>::find_or_make(
      resolved, [&] { return std::make_shared<FlatExecutable>(resolved); });
}

const Bytecode& bytecode_of(const Executable& compiled, const std::vector<bool>& is_scalar_input) {
  // A product's epilogue has few and cheap steps, so it takes more elements at once if it can.
  const auto compacts = [](const Instruction& each) { return each.strategy == Strategy::compact; };
  const int tile =
      std::ranges::any_of(compiled.program.instructions, compacts) ? kBlock : 2 * kBlock;
  return static_cast<const FlatExecutable&>(compiled).codes_for(is_scalar_input, tile)[0];
}

}  // namespace ortweld::cpu

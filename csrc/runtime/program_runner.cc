#include "runtime/program_runner.h"

#include <algorithm>

#include "core/too_large.h"
#include "passes/flat_kernel.h"
#include "passes/schedules.h"
#include "runtime/grouped_runner.h"
#include "runtime/kernel_runner.h"
#include "runtime/key.h"
#include "runtime/move_runner.h"
#include "runtime/selection_runner.h"

namespace ortweld {

// A pipeline, with its device code.
class ProgramRunner::Compiled {
 public:
  Compiled(passes::Pipeline pipeline, const passes::Storage& storage, Device& device,
           IndexPolicy policy)
      : key(pipeline, storage.inputs.size()),
        pipeline_(std::move(pipeline)),
        input_count_(storage.inputs.size()),
        output_count_(storage.outputs.size()),
        device_(device),
        policy_(policy) {
    for (passes::Kernel& kernel : pipeline_.kernels) {
      if (auto* rows = std::get_if<RowProgram>(&kernel.code)) {
        runners_.emplace_back(std::in_place_type<KernelRunner>, std::move(*rows),
                              int(kernel.inputs.size()), device, policy);
      } else if (auto* flat = std::get_if<Program>(&kernel.code)) {
        runners_.emplace_back(std::in_place_type<FlatRunner>, *flat, device);
      } else if (auto* selection = std::get_if<passes::SelectionCode>(&kernel.code)) {
        runners_.emplace_back(std::in_place_type<SelectionRunner>, std::move(*selection), device);
      } else {
        runners_.emplace_back();
      }
    }
  }

  void run(Context& context, std::span<const int64_t> sizes, std::span<const Tensor> inputs,
           const Allocate& allocate) const {
    std::vector<void*> memory;
    memory.reserve(pipeline_.tensors.size());
    for (const Tensor& input : inputs) memory.push_back(input.data);
    for (const ir::Type& type : std::span(pipeline_.tensors).subspan(inputs.size())) {
      // A nonzero's kernel asks for its output itself.
      if (!std::ranges::all_of(type.sizes, &ir::Size::is_known)) {
        memory.push_back(nullptr);
        continue;
      }
      const Shape shape = shape_of(type.sizes, sizes);
      const size_t output = memory.size() - inputs.size();
      memory.push_back(output < output_count_
                           ? allocate(output, shape).data
                           : context.scratch(shape.count() * size_of(type.element)));
    }
    GroupedRunner grouped(context, device_, policy_);
    for (size_t k = 0; k < runners_.size(); ++k)
      launch(context, k, memory, sizes, grouped, allocate);
  }

  const Key key;

 private:
  static Shape shape_of(const ir::Sizes& shape, std::span<const int64_t> sizes) {
    Shape result(shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) result[axis] = shape[axis].evaluate(sizes);
    return result;
  }

  void launch(Context& context, size_t k, std::span<void* const> memory,
              std::span<const int64_t> sizes, GroupedRunner& grouped,
              const Allocate& allocate) const {
    const passes::Kernel& kernel = pipeline_.kernels[k];
    std::vector<Tensor> inputs;
    inputs.reserve(kernel.inputs.size());
    for (const passes::Buffer& buffer : kernel.inputs)
      inputs.push_back(locate(buffer, memory, sizes));
    std::vector<void*> results;
    for (int tensor : kernel.results) results.push_back(memory[tensor]);
    if (const auto* rows = std::get_if<KernelRunner>(&runners_[k])) {
      return rows->run(context, kernel.positions.evaluate(sizes), std::move(inputs), results);
    }
    if (const auto* dot = std::get_if<passes::GroupedDot>(&kernel.code)) {
      return grouped.run(*dot, kernel.positions.evaluate(sizes), inputs, results[0]);
    }
    if (std::holds_alternative<passes::RowNumbering>(runners_[k])) {
      return number_rows(context, inputs[0], inputs[1].shape, inputs[2].shape[0], results[0]);
    }
    if (const auto* selection = std::get_if<SelectionRunner>(&runners_[k])) {
      std::vector<Tensor> lists;
      for (int tensor : kernel.results)
        lists.push_back({memory[tensor], pipeline_.tensors[tensor].element});
      return selection->run(context, inputs, lists, [&](const Shape& shape) {
        return allocate(kernel.results[0] - input_count_, shape);
      });
    }
    std::get<FlatRunner>(runners_[k]).run(context, inputs, [&](size_t j, const Shape& shape) {
      return Tensor{results[j], pipeline_.tensors[kernel.results[j]].element, shape};
    });
  }

  void number_rows(Context& context, Tensor index, const Shape& shape, int64_t length,
                   void* rows) const {
    const int64_t count = shape.count();
    if (count == 0) return;
    require_plannable(0, Shape{count / shape.back(), length}.count());
    const bool is_shared = index.shape.count() == shape.back() && index.shape.rank() > 0 &&
                           index.shape.back() == shape.back();
    if (index.shape.count() != count && !is_shared) {
      const Shape* source = &index.shape;
      void* dense = context.scratch(count * size_of(index.type));
      device_.copy(context, index.type, index.data, broadcast_layout(shape, {&source, 1}), dense);
      index.data = dense;
    }
    const IndexArray entries{index.data, index.type == DType::i64};
    device_.number_rows(context, {entries, count, shape.back(), length, is_shared, policy_,
                                  static_cast<int32_t*>(rows)});
  }

  Tensor locate(const passes::Buffer& buffer, std::span<void* const> memory,
                std::span<const int64_t> sizes) const {
    Tensor tensor{nullptr, buffer.type, shape_of(buffer.shape, sizes)};
    if (buffer.tensor == passes::Buffer::kZeros) {
      tensor.data = const_cast<void*>(device_.zeros());
    } else if (buffer.tensor != passes::Buffer::kShapeOnly) {
      const int64_t offset = buffer.offset.evaluate(sizes) * size_of(buffer.type);
      tensor.data = static_cast<char*>(memory[buffer.tensor]) + offset;
    }
    return tensor;
  }

  passes::Pipeline pipeline_;
  size_t input_count_, output_count_;
  Device& device_;
  IndexPolicy policy_;
  std::deque<std::variant<passes::RowNumbering, KernelRunner, FlatRunner, SelectionRunner>>
      runners_;
};

ProgramRunner::ProgramRunner(ir::Program program, passes::Storage storage, Device& device,
                             IndexPolicy policy)
    : program_(std::move(program)), storage_(std::move(storage)), device_(device), policy_(policy) {
  passes::require_storage(program_, storage_);
  switch (passes::choose_schedule(program_)) {
    case passes::Schedule::flat:
      flat_.emplace(passes::flat_kernel(program_)->adapt(storage_.inputs, storage_.outputs),
                    device);
      break;
    case passes::Schedule::matrices:
      matrices_.emplace(program_, storage_, device);
      break;
    case passes::Schedule::moves:
      moves_ = std::make_shared<MoveRunner>(program_, storage_, device, policy);
      break;
    case passes::Schedule::scan:
      scan_.emplace(program_, storage_, device, policy);
      break;
    case passes::Schedule::rows:
      compile_ahead();
  }
}

// Most programs state their rows' sizes, and then one key serves nearly all runs.
void ProgramRunner::compile_ahead() {
  std::optional<passes::Specialized> specialized;
  try {
    specialized = passes::specialize_ahead(program_);
  } catch (const Error&) {
    // Its claims do not say all that the shapes have to fit.
    return;
  }
  passes::Pipeline pipeline = passes::partition(std::move(*specialized), storage_,
                                                passes::Fusion::rows, device_.short_distances());
  if (pipeline.solver.has_fixed()) return;
  cache_.push_back(std::make_shared<Compiled>(std::move(pipeline), storage_, device_, policy_));
  is_compiled_ahead_ = true;
}

void ProgramRunner::run(Context& context, std::span<const Tensor> inputs,
                        const Allocate& allocate) const {
  if (flat_) return flat_->run(context, inputs, allocate);
  if (matrices_) return matrices_->run(context, inputs, allocate);
  if (moves_) return moves_->run(context, inputs, allocate);
  if (scan_) return scan_->run(context, inputs, allocate);
  const auto [compiled, sizes] = find_or_compile(inputs);
  compiled->run(context, sizes, inputs, allocate);
}

std::shared_ptr<const ProgramRunner::Compiled> ProgramRunner::compile(
    const passes::Specialized& specialized) const {
  const auto compile_with = [&](passes::Fusion fusion) {
    passes::Pipeline pipeline =
        passes::partition(specialized, storage_, fusion, device_.short_distances());
    return std::make_shared<Compiled>(std::move(pipeline), storage_, device_, policy_);
  };
  try {
    return compile_with(passes::Fusion::rows);
  } catch (const TooLarge&) {
    return compile_with(passes::Fusion::none);
  }
}

ProgramRunner::Match ProgramRunner::find_or_compile(std::span<const Tensor> inputs) const {
  constexpr size_t kMaxKeys = 32;
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<const Compiled>& compiled : cache_) {
    if (auto sizes = compiled->key.read(inputs)) return {compiled, std::move(*sizes)};
  }
  std::vector<Shape> shapes;
  for (const Tensor& input : inputs) shapes.push_back(input.shape);
  const std::shared_ptr<const Compiled> compiled = compile(passes::specialize(program_, shapes));
  if (cache_.size() == kMaxKeys) cache_.erase(cache_.begin());
  cache_.push_back(compiled);
  return {compiled, compiled->key.read(inputs).value()};
}

}  // namespace ortweld

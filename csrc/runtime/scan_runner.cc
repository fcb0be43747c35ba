#include "runtime/scan_runner.h"

#include <array>

#include "core/too_large.h"
#include "runtime/iteration_memory.h"
#include "runtime/key.h"
#include "runtime/program_runner.h"

namespace ortweld {
namespace {

using passes::Scan;

int64_t count_before(const Shape& shape, int axis) {
  return Shape(shape.begin(), shape.begin() + axis).count();
}

Shape evaluated(const ir::Sizes& sizes, std::span<const int64_t> values) {
  Shape shape;
  for (const ir::Size& size : sizes) shape.push_back(size.evaluate(values));
  return shape;
}

}  // namespace

struct ScanRunner::Compiled : passes::ScanKernel {
  Compiled(passes::ScanKernel kernel, const Scan& scan, Device& device)
      : passes::ScanKernel(std::move(kernel)),
        key(pipeline, scan.storage.inputs.size()),
        executable(device.compile(stage)) {}

  const Key key;
  const std::unique_ptr<const StageExecutable> executable;
};

class ScanRunner::Run {
 public:
  Run(const ScanRunner& runner, Context& context, std::span<const Tensor> given,
      const Allocate& allocate)
      : runner_(runner), context_(context), allocate_(allocate) {
    for (size_t k = 0; k < given.size(); ++k) inputs_[scan_.given[k]] = given[k];
    count_ = greater<int64_t>(length_of(scan_.extent, scan_.extent_axis), 0);
    require(count_ > 0 || !scan_.has_exact_items, "cannot scan an empty axis");
    // The body has the extent as an input too, and sizes there cannot be negative.
    inputs_[scan_.extent].shape[scan_.extent_axis] = count_;
    for (const Scan::State& state : scan_.states) {
      if (state.initial) inputs_[state.input] = inputs_[*state.initial];
    }
  }

  void run() {
    if (count_ > 0) iterate();
    for (const Scan::State& state : scan_.states) {
      const Tensor& last = inputs_[state.input];
      for (size_t k : state.finals)
        copy(last, {{last.shape.count()}, {{1}}}, allocate_(k, last.shape).data);
    }
    for (size_t k = 0; k < stacks_.size(); ++k) finish_stack(scan_.stacks[k], stacks_[k]);
  }

 private:
  struct Stacked {
    Shape item;
    Tensor rows;  // one for each iteration
    void* output;
  };

  int64_t length_of(int input, int axis) const {
    const Shape& shape = inputs_[input].shape;
    if (axis >= shape.rank()) fail("the shape ", shape, " has no axis ", axis);
    return shape[axis];
  }

  void iterate() {
    const int64_t most_at_once = shape_items();
    while (done_ < count_) {
      // A loop may end by its condition before it runs out of entries.
      if (done_ == entries_ && !goes_on()) return;
      if (done_ == entries_) fail_on_index(shortest_, shortest_);
      std::optional<Match> match = runner_.find_or_compile(inputs_);
      const int64_t positions = match ? positions_for_kernel(*match) : 0;
      const int64_t iterations = positions > 0 ? lesser(entries_ - done_, most_at_once) : 1;
      if (positions == 0 && !goes_on()) return;
      for (const Scan::Item& item : scan_.items) line_up(item, iterations);
      if (positions > 0) {
        launch(*match, positions, iterations);
      } else {
        run_one_iteration();
      }
      done_ += iterations;
    }
  }

  // With 0, an iteration runs alone. That is also right if there are no positions, since nothing
  // would then update a state that they share.
  int64_t positions_for_kernel(const Match& match) const {
    // Larger products are worth a launch each, which can use tensor cores.
    constexpr int64_t kMostMultiplications = 1 << 25;
    const passes::Kernel& kernel = match.compiled->pipeline.kernels[0];
    const RowProgram& code = std::get<RowProgram>(kernel.code);
    int64_t each = 1;
    for (const RowInstruction& step : code.instructions) {
      if (step.kind == Kind::matmul) each += step.size() * code[step.operands[1]].shape[0];
    }
    const int64_t positions = kernel.positions.evaluate(match.sizes);
    return each > 1 && positions > kMostMultiplications / each && !scan_.condition ? 0 : positions;
  }

  bool goes_on() {
    if (!scan_.condition) return true;
    const Tensor& flag = inputs_[*scan_.condition];
    require(flag.shape.count() == 1, "a condition must have one element");
    return device_.read(context_, static_cast<const Bool*>(flag.data));
  }

  // It gives how many iterations' items to line up at a time: enough to be worth a launch.
  int64_t shape_items() {
    constexpr int64_t kLeastIterations = 16, kMostBytes = 1 << 25;
    int64_t bytes = 0;
    entries_ = count_;
    for (const Scan::Item& item : scan_.items) {
      const int64_t length = length_of(item.tensor, item.axis);
      if (length != count_ && scan_.has_exact_items) {
        fail("a scan of ", count_, " iterations has an input of ", length);
      }
      const int64_t left = greater<int64_t>(length - item.skipped, 0);
      if (const int64_t entries = ceil_div(left, std::abs(item.step)); entries < entries_) {
        entries_ = entries;
        shortest_ = length;
      }
      Tensor& entry = inputs_[item.input] = inputs_[item.tensor];
      entry.shape.erase(item.axis);
      if (count_before(entry.shape, item.axis) > 1) bytes += entry.bytes();
    }
    if (entries_ < count_ && !scan_.condition) fail_on_index(shortest_, shortest_);
    if (bytes == 0) return count_;
    const int64_t budget = lesser(8 * device_.launch_cost(), kMostBytes);
    return ceil_div(budget, bytes * kLeastIterations) * kLeastIterations;
  }

  // Kernels take items that are dense, so those of an inner axis are copied.
  void line_up(const Scan::Item& item, int64_t iterations) {
    Tensor whole = inputs_[item.tensor];
    const int64_t length = whole.shape[item.axis];
    const int64_t outer = count_before(whole.shape, item.axis);
    const int64_t inner = whole.shape.count(item.axis + 1);
    const int64_t step = std::abs(item.step);
    const int64_t passed = item.skipped + done_ * step;
    const int64_t first = item.step > 0 ? passed : length - 1 - passed - (iterations - 1) * step;
    const int64_t bytes = inputs_[item.input].bytes();
    if (bytes > 0)
      whole.data = static_cast<char*>(whole.data) + first * inner * size_of(whole.type);
    if (outer > 1) {
      void* rows = memory_[item.input][0].take(context_, iterations * bytes);
      copy(whole, {{iterations, outer, inner}, {{step * inner, length * inner, 1}}}, rows);
      cursors_[item.input] = Cursor::along(rows, iterations, bytes, item.step < 0);
    } else {
      cursors_[item.input] = Cursor::along(whole.data, iterations, step * bytes, item.step < 0);
    }
    inputs_[item.input].data = cursors_[item.input].data;
  }

  void run_one_iteration() {
    std::vector<Tensor> results(scan_.body.outputs.size());
    const auto place = [&](size_t k, const Shape& shape) {
      results[k] = {nullptr, scan_.storage.outputs[k], shape};
      results[k].data = k < scan_.states.size()
                            ? spare_for(scan_.states[k].input, results[k].bytes())
                            : stack_cursor(k, shape).data;
      return results[k];
    };
    iteration_context_.rewind();
    runner_.one_iteration().run(iteration_context_, inputs_, place);
    for (size_t k = 0; k < scan_.states.size(); ++k) inputs_[scan_.states[k].input] = results[k];
  }

  void launch(const Match& match, int64_t positions, int64_t iterations) {
    const passes::Pipeline& pipeline = match.compiled->pipeline;
    const passes::Kernel& kernel = pipeline.kernels[0];
    std::vector<Cursor> results;
    for (size_t k = 0; k < kernel.results.size(); ++k) {
      const Shape shape = evaluated(pipeline.tensors[kernel.results[k]].sizes, match.sizes);
      results.push_back(k < scan_.states.size()
                            ? double_buffer(scan_.states[k].input, shape.count())
                            : stack_cursor(k, shape));
    }
    const RowProgram& code = std::get<RowProgram>(kernel.code);
    std::vector<RowSource> sources;
    std::vector<Motion> motions;
    for (int id : match.compiled->stage.sources) {
      const RowInstruction& load = code[id];
      const passes::Buffer& buffer = kernel.inputs[load.number];
      const Cursor cursor = cursor_of(buffer, match.sizes);
      const bool is_state = cursor.motion.mask == 1 && load.at.access == Access::position;
      const int64_t rows =
          is_state ? positions
                   : evaluated(buffer.shape, match.sizes).count() / code.source_width(load);
      sources.push_back({cursor.data, rows, positions / greater<int64_t>(rows, 1)});
      motions.push_back(cursor.motion);
    }
    std::vector<RowTarget> targets;
    for (const Cursor& result : results) {
      targets.push_back({result.data, positions});
      motions.push_back(result.motion);
    }
    match.compiled->executable->run(context_, {.sources = sources,
                                               .targets = targets,
                                               .count = positions,
                                               .policy = runner_.policy_,
                                               .computes_indices = match.compiled->computes_indices,
                                               .iterations = iterations,
                                               .motions = motions});
    for (const Scan::State& state : scan_.states) {
      const auto [data, motion] = cursors_[state.input];
      inputs_[state.input].data = motion.at(data, iterations);
    }
  }

  Cursor cursor_of(const passes::Buffer& buffer, std::span<const int64_t> sizes) const {
    if (buffer.tensor == passes::Buffer::kZeros) return {static_cast<char*>(zeros_)};
    Cursor cursor = cursors_[buffer.tensor];
    if (cursor.data == nullptr) cursor.data = static_cast<char*>(inputs_[buffer.tensor].data);
    cursor.data += buffer.offset.evaluate(sizes) * size_of(buffer.type);
    return cursor;
  }

  // Repeats the state to so many elements, and gives where the kernel writes it.
  Cursor double_buffer(int input, int64_t elements) {
    Tensor& state = inputs_[input];
    const int64_t own = state.shape.count();
    const int64_t bytes = elements * size_of(state.type);
    char* even = spare_for(input, bytes);
    copy(state, {{elements / own, own}, {{0, 1}}}, even);
    state.data = even;
    char* odd = spare_for(input, bytes);
    cursors_[input] = {even, {odd - even, 1}};
    return {odd, {even - odd, 1}};
  }

  // The one of a state's two buffers that it does not lie in.
  char* spare_for(int input, int64_t bytes) {
    auto& [first, second] = memory_[input];
    return (first.holds(inputs_[input].data) ? second : first).take(context_, bytes);
  }

  Cursor stack_cursor(size_t result, const Shape& item) {
    const size_t k = result - scan_.states.size();
    const Scan::Stack& stack = scan_.stacks[k];
    if (!stacks_[k]) stacks_[k] = start_stack(stack, item, scan_.storage.outputs[result]);
    if (item != stacks_[k]->item) fail("cannot stack ", item, " on ", stacks_[k]->item);
    const Tensor& rows = stacks_[k]->rows;
    Cursor cursor = Cursor::along(rows.data, count_, rows.bytes() / count_, stack.is_reversed);
    cursor.data = cursor.motion.at(cursor.data, done_);
    return cursor;
  }

  Stacked start_stack(const Scan::Stack& stack, const Shape& item, DType type) {
    if (stack.axis > item.rank()) fail("cannot stack ", item, " along axis ", stack.axis);
    Tensor rows{nullptr, type, item};
    rows.shape.insert(stack.axis, {count_});
    void* output = allocate_(stack.output, rows.shape).data;
    rows.data = count_before(item, stack.axis) > 1 ? context_.scratch(rows.bytes()) : output;
    return {item, rows, output};
  }

  void finish_stack(const Scan::Stack& stack, const std::optional<Stacked>& stacked) {
    if (!stacked) {
      allocate_(stack.output, stack.empty);
    } else if (stacked->rows.data != stacked->output) {
      const int64_t outer = count_before(stacked->item, stack.axis);
      const int64_t inner = stacked->item.count(stack.axis);
      copy(stacked->rows, {{outer, count_, inner}, {{inner, outer * inner, 1}}}, stacked->output);
    }
  }

  void copy(const Tensor& source, const Layout& layout, void* target) {
    if (layout.sizes.count() > 0)
      device_.copy(context_, source.type, source.data, layout.collapsed(), target);
  }

  const ScanRunner& runner_;
  const Scan& scan_ = runner_.scan_;
  Device& device_ = runner_.device_;
  Context& context_;
  IterationContext iteration_context_{context_};
  const Allocate& allocate_;
  void* const zeros_ = const_cast<void*>(device_.zeros());
  int64_t count_ = 0, done_ = 0;
  int64_t entries_ = 0, shortest_ = 0;  // how many iterations have items, and the axis that ends
  // These go by the body's inputs. The one that nothing else sets is the counter.
  std::vector<Tensor> inputs_{scan_.storage.inputs.size(), Tensor{zeros_, DType::i64}};
  std::vector<Cursor> cursors_{inputs_.size()};
  std::vector<std::array<ReusedMemory, 2>> memory_{inputs_.size()};
  std::vector<std::optional<Stacked>> stacks_{scan_.stacks.size()};
};

ScanRunner::ScanRunner(const ir::Program& program, const passes::Storage& storage, Device& device,
                       IndexPolicy policy)
    : scan_(program, storage), device_(device), policy_(policy) {
  try {
    compile_ahead();
  } catch (const TooLarge&) {
    // Its runs will take an iteration at a time.
  }
}

void ScanRunner::compile_ahead() {
  std::optional<passes::Specialized> body;
  try {
    body = passes::specialize_ahead(scan_.body);
  } catch (const Error&) {
    // Its claims do not say all that the shapes have to fit.
    return;
  }
  passes::ScanKernel kernel = passes::scan_kernel(scan_, std::move(*body));
  if (kernel.pipeline.solver.has_fixed()) return;
  cache_.push_back(std::make_shared<Compiled>(std::move(kernel), scan_, device_));
}

void ScanRunner::run(Context& context, std::span<const Tensor> inputs,
                     const Allocate& allocate) const {
  Run(*this, context, inputs, allocate).run();
}

std::optional<ScanRunner::Match> ScanRunner::find_or_compile(std::span<const Tensor> inputs) const {
  constexpr size_t kMaxKeys = 32;
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<const Compiled>& compiled : cache_) {
    if (auto sizes = compiled->key.read(inputs)) return Match{compiled, std::move(*sizes)};
  }
  std::vector<Shape> shapes;
  for (const Tensor& input : inputs) shapes.push_back(input.shape);
  if (misfits_.contains(shapes)) return std::nullopt;
  try {
    passes::ScanKernel kernel = passes::scan_kernel(scan_, passes::specialize(scan_.body, shapes));
    const auto compiled = std::make_shared<const Compiled>(std::move(kernel), scan_, device_);
    if (cache_.size() == kMaxKeys) cache_.erase(cache_.begin());
    cache_.push_back(compiled);
    return Match{compiled, compiled->key.read(inputs).value()};
  } catch (const TooLarge&) {
    if (misfits_.size() == kMaxKeys) misfits_.clear();
    misfits_.insert(std::move(shapes));
    return std::nullopt;
  }
}

const ProgramRunner& ScanRunner::one_iteration() const {
  const std::lock_guard lock(mutex_);
  if (!one_iteration_) {
    one_iteration_ = std::make_shared<ProgramRunner>(scan_.body, scan_.storage, device_, policy_);
  }
  return *one_iteration_;
}

}  // namespace ortweld

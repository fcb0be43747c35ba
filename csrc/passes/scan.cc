#include "passes/scan.h"

#include <array>
#include <set>

#include "core/too_large.h"
#include "passes/layout.h"
#include "passes/schedules.h"

namespace ortweld::passes {
namespace {

bool suits_scan(const ir::Instruction& instruction) {
  using enum ir::Kind;
  const ir::Kind kind = instruction.kind;
  return instruction.is_input() || instruction.is_elementwise() || instruction.is_view() ||
         kind == constant || kind == concat || kind == gather || kind == reduce || kind == dot;
}

// As on stock ONNX Runtime, a size that is not known before the run is then 0.
Shape shape_without_iterations(const ir::Instruction& stack) {
  Shape shape;
  for (const ir::Size& size : stack.type.sizes) shape.push_back(size.is_number() ? size.factor : 0);
  shape.resize(greater(shape.rank(), stack.axes[0] + 1));
  shape[stack.axes[0]] = 0;
  return shape;
}

// In the body, a `last` or a `stack` only checks its claim.
ir::Instruction as_claim(const ir::Instruction& instruction) {
  ir::Type type = instruction.type;
  if (instruction.kind == ir::Kind::stack && instruction.axes[0] < type.rank()) {
    type.sizes.erase(type.sizes.begin() + instruction.axes[0]);
  }
  const int value = instruction.operands[1];
  return {ir::Kind::reshape, std::move(type), {value, value}};
}

int append_successor(ir::Program& body, int counter) {
  const ir::Type scalar{DType::i64, {}, false};
  body.instructions.push_back({.kind = ir::Kind::constant, .type = scalar, .bits = 1});
  body.instructions.push_back({.kind = ir::Kind::apply,
                               .type = scalar,
                               .operands = {counter, body.size() - 1},
                               .opcode = Opcode::add});
  return body.size() - 1;
}

bool is_read(const ir::Program& program, int id) {
  const auto reads = [&](const ir::Instruction& reader) {
    return std::ranges::count(reader.operands, id) > 0;
  };
  return std::ranges::any_of(program.instructions, reads);
}

// Later runs with this key then keep the shapes too.
void require_steady_shapes(const Scan& scan, Specialized& body) {
  const std::vector<int> inputs = body.program.inputs();
  const auto equate = [&](const ir::Size& a, const ir::Size& b) {
    return body.solver.equate(a, b);
  };
  for (size_t k = 0; k < scan.states.size(); ++k) {
    const ir::Type& current = body.program[inputs[scan.states[k].input]].type;
    const ir::Type& next = body.program[body.program.outputs[k]].type;
    require_room(std::ranges::equal(current.sizes, next.sizes, equate),
                 "a state changes its shape");
  }
  for (ir::Instruction& instruction : body.program.instructions) {
    for (ir::Size& size : instruction.type.sizes) size = body.solver.resolve(size);
  }
}

// A kernel may run one iteration too many, which must then change nothing and cannot fail.
void mask_updates(const Scan& scan, ir::Program& body) {
  require_room(!body.has(ir::Kind::gather), "it has both a condition and a gather");
  const std::vector<int> inputs = body.inputs();
  const int flag = body.size();
  require(ir::product(body[inputs[*scan.condition]].type.sizes) == 1,
          "a condition must have one element");
  body.instructions.push_back(
      {ir::Kind::reshape, {DType::boolean, {}, false}, {inputs[*scan.condition]}});
  for (size_t k = 0; k < scan.states.size(); ++k) {
    const int current = inputs[scan.states[k].input];
    body.instructions.push_back(
        {ir::Kind::select, body[current].type, {flag, body.outputs[k], current}});
    body.outputs[k] = body.size() - 1;
  }
}

// Lays the body out over some positions, which are each on their own.
class ScanLayout {
 public:
  ScanLayout(const Scan& scan, const ir::Size& positions) : scan_(scan), positions_(positions) {}

  Pipeline lay_out(Specialized body) {
    for (size_t k = 0; k < body.program.outputs.size(); ++k) spread(body.program, k);
    const size_t result_count = body.program.outputs.size();
    Pipeline pipeline = partition_over(positions_, std::move(body), scan_.storage);
    require_room(pipeline.kernels.size() == 1 && pipeline.kernels[0].results.size() == result_count,
                 "an iteration takes several kernels");
    Kernel& kernel = pipeline.kernels[0];
    int64_t elements = 0;
    for (RowInstruction& step : std::get<RowProgram>(kernel.code).instructions) {
      require_room(step.shape.count() <= kMaxScanRowSize, "more than ", kMaxScanRowSize,
                   " elements of an iteration depend on one another");
      elements += step.size();
      if (step.kind == Kind::load) settle_load(step, kernel.inputs[step.number], pipeline);
    }
    require_room(elements <= kMaxElements, "an iteration is too long for rows this wide");
    return pipeline;
  }

 private:
  static constexpr int64_t kMaxElements = 1 << 24, kMaxSharedState = 16;

  // Each position keeps a copy of a small state that is the same for all, such as the counter.
  void spread(ir::Program& body, size_t output) {
    const ir::Type type = body[body.outputs[output]].type;
    if (leading_axes(type, positions_)) return;
    const ir::Size size = ir::product(type.sizes);
    require_room(output < scan_.states.size() && size.is_number() && size.factor <= kMaxSharedState,
                 "its results have no axes in common");
    ir::Instruction copies{ir::Kind::broadcast, type, {body.outputs[output]}};
    copies.type.sizes.insert(copies.type.sizes.begin(), positions_);
    body.outputs[output] = body.size();
    body.instructions.push_back(std::move(copies));
    copied_.insert(scan_.states[output].input);
  }

  // Devices take a shared row for one that never changes, so what moves is loaded by position.
  void settle_load(RowInstruction& load, const Buffer& buffer, const Pipeline& pipeline) const {
    const bool is_state = std::ranges::count(scan_.states, buffer.tensor, &Scan::State::input) > 0;
    const bool is_item = std::ranges::count(scan_.items, buffer.tensor, &Scan::Item::input) > 0;
    if (!is_state && !is_item) return;
    require_room(!load.is_matrix(), "a matrix changes between iterations");
    const bool is_shared = positions_ == 1 || copied_.contains(buffer.tensor);
    const bool reads_own_row =
        load.at.access == (is_shared ? Access::shared : Access::position) || positions_ == 1;
    const bool is_whole =
        ir::product(buffer.shape) == ir::product(pipeline.tensors[buffer.tensor].sizes);
    require_room(!is_state || (reads_own_row && is_whole),
                 "one part of a state depends on another");
    if (load.is_shared()) load.at = {Access::position};
  }

  const Scan& scan_;
  const ir::Size positions_;
  std::set<int> copied_;  // inputs
};

// A layout with fewer of these is better, and the first counts most.
std::array<bool, 5> faults_of(const Pipeline& pipeline) {
  constexpr int kLongRow = 4096;
  const Kernel& kernel = pipeline.kernels[0];
  int widest = 1;
  bool repeats_rows = false;
  for (const RowInstruction& step : std::get<RowProgram>(kernel.code).instructions) {
    if (!step.is_matrix()) widest = greater(widest, step.size());
    repeats_rows |= step.at.repeats_rows();
  }
  return {pipeline.solver.has_fixed(), widest > kLongRow, kernel.positions == 1, repeats_rows,
          widest == 1};
}

}  // namespace

Scan::Scan(const ir::Program& program, const Storage& stored) : body(program) {
  std::vector<int> inputs(program.size()), nexts(program.size());  // by instruction
  std::vector<int> carried;
  int counter = 0;
  for (int id = 0; id < program.size(); ++id) {
    const ir::Instruction& instruction = program[id];
    const std::vector<int>& operands = instruction.operands;
    const int input = inputs[id] = int(storage.inputs.size());
    if (instruction.is_input()) {
      storage.inputs.push_back(stored.inputs[given.size()]);
      given.push_back(input);
    } else if (instruction.kind == ir::Kind::scan) {
      counter = id;
      extent = inputs[operands[0]];
      extent_axis = instruction.axes[0];
      has_exact_items = program[operands[0]].kind == ir::Kind::input;
      storage.inputs.push_back(DType::i64);
    } else if (instruction.kind == ir::Kind::state) {
      carried.push_back(id);
      if (instruction.is_condition()) condition = input;
      states.push_back({input, inputs[operands[1]]});
      storage.inputs.push_back(storage.inputs[inputs[operands[1]]]);
    } else if (instruction.kind == ir::Kind::item) {
      items.push_back({input, inputs[operands[1]], instruction.axes[0], instruction.numbers[0],
                       instruction.numbers[1]});
      storage.inputs.push_back(storage.inputs[inputs[operands[1]]]);
    } else {
      if (instruction.kind == ir::Kind::last) nexts[operands[0]] = id;
      if (instruction.leaves_scan()) body.instructions[id] = as_claim(instruction);
      continue;
    }
    if (!instruction.is_input()) body.instructions[id] = {ir::Kind::input, instruction.type};
  }

  body.outputs.clear();
  for (int id : carried) body.outputs.push_back(nexts[id]);
  if (is_read(body, counter)) {
    states.push_back({inputs[counter], std::nullopt});
    body.outputs.push_back(append_successor(body, counter));
  }
  for (const State& state : states) storage.outputs.push_back(storage.inputs[state.input]);
  for (size_t k = 0; k < program.outputs.size(); ++k) {
    const ir::Instruction& output = program[program.outputs[k]];
    if (output.kind == ir::Kind::last) {
      const int input = inputs[output.operands[0]];
      require(size_of(stored.outputs[k]) == size_of(storage.inputs[input]),
              "a state's last value must be stored like its first");
      std::ranges::find(states, input, &State::input)->finals.push_back(k);
      continue;
    }
    stacks.push_back(
        {k, output.axes[0], output.flags.contains("reverse"), shape_without_iterations(output)});
    body.outputs.push_back(program.outputs[k]);
    storage.outputs.push_back(stored.outputs[k]);
  }
  require(
      std::ranges::all_of(body.instructions, suits_scan) && choose_schedule(body) == Schedule::rows,
      "a scan's body can hold only arithmetic, views, gathers, reductions and small products");
}

ScanKernel scan_kernel(const Scan& scan, Specialized body) {
  require_steady_shapes(scan, body);
  if (scan.condition) mask_updates(scan, body.program);
  for (ir::Instruction& instruction : body.program.instructions) {
    instruction.computes_index = instruction.kind == ir::Kind::gather;
    require_room(!instruction.computes_index || instruction.index_axis() == 0,
                 "it gathers along an inner axis");
  }
  std::set<ir::Size> candidates;
  for (int id : body.program.outputs) {
    const std::span<const ir::Size> sizes = body.program[id].type.sizes;
    for (size_t axes = 0; axes <= sizes.size(); ++axes)
      candidates.insert(ir::product(sizes.first(axes)));
  }
  std::optional<Pipeline> best;
  std::string reason;
  for (const ir::Size& positions : candidates) {
    try {
      Pipeline pipeline = ScanLayout(scan, positions).lay_out(body);
      if (!best || faults_of(pipeline) <= faults_of(*best)) best = std::move(pipeline);
    } catch (const Error& error) {
      if (positions == 1) reason = error.what();
    }
  }
  require_room(best.has_value(), reason);
  const RowProgram& code = std::get<RowProgram>(best->kernels[0].code);
  Stage stage =
      split_into_stages(code, Walks(output_tensor(code, code.stores.size()), kInOrder))[0];
  stage.is_scan = true;
  for (size_t k = 0; k < stage.sources.size(); ++k) {
    const Buffer& buffer = best->kernels[0].inputs[code[stage.sources[k]].number];
    if (buffer.tensor == scan.condition) stage.condition = int(k);
  }
  return {std::move(*best), std::move(stage), body.program.has(ir::Kind::gather)};
}

ScanKernel likely_kernel(const ir::Program& program) {
  const Scan scan(program, plain_storage(program));
  return scan_kernel(scan, specialize_ahead(scan.body));
}

}  // namespace ortweld::passes

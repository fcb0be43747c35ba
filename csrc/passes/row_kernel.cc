#include "passes/row_kernel.h"

#include <algorithm>

#include "passes/flat_kernel.h"

namespace ortweld::passes {
namespace {

enum ScatterOperand { kStart, kUpdates, kIndex, kResetValue };

// Kernels hold every narrow value as a float32, so arithmetic needs no cast before it.
int without_widening(const ir::Program& program, int id) {
  const ir::Instruction& cast = program[id];
  if (cast.kind != ir::Kind::cast || cast.type.element != DType::f32) return id;
  return is_narrow(program[cast.operands[0]].type.element) ? cast.operands[0] : id;
}

// Rows broadcast from their last axis, so a reshape that only puts ones before them is not needed.
int without_padding(const ir::Program& program, int id, const Tiling& tiling) {
  const auto trimmed_row = [&](int value) -> std::optional<ir::Sizes> {
    const ir::Sizes& sizes = program[value].type.sizes;
    const std::optional<int> axes = leading_axes(program[value].type, tiling.rows);
    if (!axes) return std::nullopt;
    const auto is_long = [](const ir::Size& size) { return size != 1; };
    return ir::Sizes(std::find_if(sizes.begin() + *axes, sizes.end(), is_long), sizes.end());
  };
  while (program[id].kind == ir::Kind::reshape &&
         trimmed_row(id) == trimmed_row(program[id].operands[0])) {
    id = program[id].operands[0];
  }
  return id;
}

}  // namespace

void RowKernelBuilder::store(int id, int tensor, DType type) {
  const Tiling tiling = Tiling::of(kernel_.positions);
  const bool scatters = program_[id].kind == ir::Kind::scatter;
  const Shape row = scatters ? indexed_row(id) : row_of(program_[id].type, tiling);
  if (row.count() == 0 || (!scatters && kernel_.positions == 0)) return;
  const Store store = scatters ? scatter(id) : Store{lower(id, tiling), type};
  require(store.type == type, "a scatter's result must be stored like its start");
  code_.stores.push_back(store);
  kernel_.results.push_back(tensor);
}

// Operands come first. A list of pending values keeps a long program from exhausting the stack.
int RowKernelBuilder::lower(int root, const Tiling& root_tiling) {
  std::vector<std::pair<int, Tiling>> pending{{root, root_tiling}};
  while (!pending.empty()) {
    const auto [id, tiling] = pending.back();
    if (steps_.contains({id, tiling})) {
      pending.pop_back();
      continue;
    }
    const std::optional<std::vector<RowOperand>> operands = operands_of(id, tiling);
    if (!operands) {
      steps_[{id, tiling}] = load(id, row_of(program_[id].type, tiling), {tiling.access});
      continue;
    }
    const size_t waiting = pending.size();
    for (const RowOperand& operand : *operands) {
      if (operand.tiling && !steps_.contains({operand.id, *operand.tiling})) {
        pending.emplace_back(operand.id, *operand.tiling);
      }
    }
    std::reverse(pending.begin() + waiting, pending.end());
    if (pending.size() == waiting) steps_[{id, tiling}] = compute(id, tiling, *operands);
  }
  return steps_.at({root, root_tiling});
}

// Those that need a step. Nothing if the value is loaded.
std::optional<std::vector<RowOperand>> RowKernelBuilder::operands_of(int id, const Tiling& tiling) {
  if (memory_.is_stored(id)) return std::nullopt;
  std::optional<std::vector<RowOperand>> operands = row_operands(program_, id, tiling);
  if (!operands) return std::nullopt;
  for (RowOperand& operand : *operands) {
    if (program_[id].kind == ir::Kind::apply) operand.id = without_widening(program_, operand.id);
    if (program_[id].is_elementwise() && operand.tiling) {
      operand.id = without_padding(program_, operand.id, *operand.tiling);
    }
  }
  std::erase_if(*operands, [&](const RowOperand& operand) {
    return operand.tiling && row_of(program_[operand.id].type, *operand.tiling).count() == 0;
  });
  return operands;
}

int RowKernelBuilder::compute(int id, const Tiling& tiling,
                              const std::vector<RowOperand>& operands) {
  const ir::Instruction instruction = program_[id];
  const int axes = leading_axes(instruction.type, tiling.rows).value();
  const Shape row = row_of(instruction.type, tiling);
  std::vector<int> steps;
  for (const RowOperand& operand : operands) {
    steps.push_back(operand.tiling ? steps_.at({operand.id, *operand.tiling})
                                   : load_broadcast(operand.id, instruction.type, tiling));
  }
  // The result has elements, so an operand without any is a piece, or has an axis that is summed.
  switch (instruction.kind) {
    case ir::Kind::reshape:
      return view(steps.at(0), row);
    case ir::Kind::broadcast:
      return expand(steps.at(0), row);
    case ir::Kind::transpose:
    case ir::Kind::slice:
      return rearrange(instruction, axes, row, steps.at(0));
    case ir::Kind::gather:
      return steps.empty() ? view(gather(id), row)
                           : look_up(instruction.operands[0], row, steps[0]);
    case ir::Kind::sample:
      return sample(instruction, row, steps.at(0));
    case ir::Kind::dot:
      return steps.empty() ? reduce_nothing(instruction, row)
                           : multiply(instruction, row, steps[0]);
    case ir::Kind::reduce:
    case ir::Kind::concat: {
      if (steps.empty()) return reduce_nothing(instruction, row);
      const Kind kind = instruction.kind == ir::Kind::reduce ? Kind::fold : Kind::concat;
      const int step = append(kind, instruction.type.element, steps, row);
      (*this)[step].axis = instruction.axes[0] - axes;
      (*this)[step].fold = instruction.fold;
      return step;
    }
    default:
      return elementwise(instruction, row, steps);
  }
}

// Its leading axes are broadcast in memory, and its row stays as it is.
int RowKernelBuilder::load_broadcast(int id, const ir::Type& reader, const Tiling& tiling) {
  const ir::Type type = program_[id].type;
  const int row_rank = reader.rank() - leading_axes(reader, tiling.rows).value();
  ir::Sizes sizes(reader.sizes.begin(), reader.sizes.end() - row_rank);
  sizes.insert(sizes.end(), type.sizes.end() - row_rank, type.sizes.end());
  const int spread = memory_.broadcast(id, sizes);
  return load(spread, fixed(std::span(sizes).last(row_rank)), {tiling.access});
}

int RowKernelBuilder::elementwise(const ir::Instruction& instruction, const Shape& row,
                                  std::vector<int> steps) {
  Instruction step = arithmetic_of(instruction);
  step.operands = std::move(steps);
  return append({step, row});
}

int RowKernelBuilder::rearrange(const ir::Instruction& instruction, int axes, const Shape& row,
                                int operand) {
  const Shape source = (*this)[operand].shape;
  const Strides strides = broadcast_strides(source, source.rank());
  const int step = append(Kind::view, instruction.type.element, {operand}, row);
  RowInstruction& view = (*this)[step];
  if (instruction.kind == ir::Kind::transpose) {
    for (int axis : std::span(instruction.axes).subspan(axes))
      view.strides.push_back(strides[axis - axes]);
    return step;
  }
  const int axis = instruction.axes[0] - axes;
  view.strides = strides;
  view.offset = instruction.range.start * strides[axis];
  view.strides[axis] *= instruction.range.count > 1 ? instruction.range.step : 1;
  return step;
}

// As on stock ONNX Runtime, the mean of nothing is 0.
int RowKernelBuilder::reduce_nothing(const ir::Instruction& reduce, const Shape& row) {
  const int step = append(Kind::constant, reduce.type.element, {}, {});
  (*this)[step].bits = visit_type(reduce.type.element, [&](auto tag) -> uint64_t {
    using T = Wide<decltype(tag)>;
    if (reduce.fold == Fold::max) return bit_cast<BitsOf<T>>(Folder<Fold::max, T>::identity());
    if (reduce.fold == Fold::min) return bit_cast<BitsOf<T>>(Folder<Fold::min, T>::identity());
    return 0;
  });
  return expand(step, row);
}

int RowKernelBuilder::multiply(const ir::Instruction& dot, const Shape& row, int step) {
  const Shape shape = fixed(program_[dot.operands[1]].type.sizes);
  require(shape.count() <= kMaxMatrixSize, "a matrix has more than ", kMaxMatrixSize, " elements");
  const int matrix = load(dot.operands[1], shape, {Access::matrix});
  return append(Kind::matmul, DType::f32, {step, matrix}, row);
}

int RowKernelBuilder::sample(const ir::Instruction& sample, const Shape& row, int grid) {
  const int64_t points = (*this)[grid].size() / 2;
  std::vector<int> coordinates;
  for (int axis : {0, 1}) {
    coordinates.push_back(append(Kind::view, DType::f32, {grid}, {points}));
    (*this)[coordinates.back()].offset = axis;
    (*this)[coordinates.back()].strides = {2};
  }
  const ir::Sizes shape = program_[sample.operands[0]].type.sizes;
  const auto [buffer, order] = before_transpose(program_, memory_, sample.operands[0]);
  const ImageSource source{input_for(buffer),
                           input_for({Buffer::kShapeOnly, buffer.type, 0, shape}), order, points};
  std::vector<ImageSource>& images = code_.images;
  const int number = int(std::ranges::find(images, source) - images.begin());
  if (number == std::ssize(images)) images.push_back(source);
  require(number < kMaxImages, "more than ", kMaxImages, " images");

  const int step = append(Kind::sample, DType::f32, coordinates, row);
  const std::vector<int64_t>& settings = sample.numbers;
  (*this)[step].number = number;
  (*this)[step].sampling = {settings[0] != 0, Padding(settings[1]), settings[2] != 0};
  return step;
}

int RowKernelBuilder::gather(int id) {
  const ir::Instruction gather = program_[id];
  const int table = gather.operands[0];
  const int index = gather.operands[1];
  const Shape row = indexed_row(id);
  if (gather.index_axis() > 0 || !is_segment(table, index)) return load(table, row, indexed_by(id));
  if (!segments_.contains(table)) {
    segments_.emplace(table, -1);
    require(segments_.size() <= kMaxSegments, "more than ", kMaxSegments, " segments");
    const Store store = scatter(table);
    const int step = append(Kind::segment, gather.type.element, {store.value}, row);
    (*this)[step].at = store.at;
    (*this)[step].scatter = store.scatter;
    segments_[table] = step;
  }
  return segments_.at(table);
}

int RowKernelBuilder::look_up(int table, const Shape& row, int index_step) {
  const int input = flat_input_for(table);
  const int step = append(Kind::load, kernel_.inputs[input].type, {index_step}, row);
  (*this)[step].number = input;
  (*this)[step].at = {Access::computed};
  return step;
}

// Whether the table is a scatter by the same index, over this kernel's positions.
bool RowKernelBuilder::is_segment(int table, int index) {
  if (program_[table].kind != ir::Kind::scatter || memory_.is_stored(table)) return false;
  const int destinations = program_[table].operands[kIndex];
  return program_[table].index_axis() == 0 && update_count(program_, table) == kernel_.positions &&
         without_reshapes(program_, destinations) == without_reshapes(program_, index);
}

Store RowKernelBuilder::scatter(int id) {
  const ir::Instruction instruction = program_[id];
  const int updates = instruction.operands[kUpdates];
  const Shape row = indexed_row(id);
  const Addressing at = indexed_by(id);
  const bool fills = program_[updates].type.rank() == 0;
  // Sizes prove nothing beside a 0, so updates that have no rows are never looked at.
  const int given = kernel_.positions == 0
                        ? append(Kind::constant, instruction.type.element, {}, {})
                        : lower(updates, fills ? Tiling::of(1) : Tiling::of(kernel_.positions));
  const int value = expand(given, row);
  const Scatter reduction = reduction_of(id);
  return {value, reduction.type, at, reduction};
}

Scatter RowKernelBuilder::reduction_of(int id) {
  const ir::Instruction instruction = program_[id];
  const ir::ScatterMode& mode = instruction.scatter;
  // The runner broadcasts the start straight into the result.
  const int whole = without_reshapes(program_, instruction.operands[kStart]);
  const Buffer start = memory_.buffer_of(start_of(program_, id));

  Scatter scatter{start.type, mode.reduction};
  scatter.start = input_for(start);
  scatter.shape = input_for({Buffer::kShapeOnly, start.type, 0, program_[whole].type.sizes});
  const bool is_spread =
      ir::product(program_[instruction.operands[kIndex]].type.sizes) != kernel_.positions;
  scatter.divides = mode.divides && !(mode.counts_index && is_spread);
  if (mode.reset) {
    const Buffer value = memory_.buffer_of(instruction.operands[kResetValue]);
    require(value.type == scatter.type, "a reset value must be stored like the start");
    scatter.reset = *mode.reset;
    scatter.reset_value = input_for(value);
  }
  if (mode.has_plan) {
    const auto end = instruction.operands.end();
    scatter.plan = {flat_input_for(end[-2]), flat_input_for(end[-1])};
  }
  return scatter;
}

int RowKernelBuilder::load(int id, const Shape& row, const Addressing& at) {
  const int input = flat_input_for(id);
  for (int step = 0; step < code_.size(); ++step) {
    const RowInstruction& other = (*this)[step];
    if (other.kind != Kind::load || other.number != input || other.at != at) continue;
    if (other.is_matrix() ? other.shape == row : other.shape.count() == row.count()) {
      return view(step, row);
    }
  }
  const int step = append(Kind::load, kernel_.inputs[input].type, {}, row);
  (*this)[step].number = input;
  (*this)[step].at = at;
  return step;
}

Shape RowKernelBuilder::indexed_row(int id) {
  const ir::Sizes& table = program_[program_[id].operands[0]].type.sizes;
  return fixed(std::span(table).subspan(program_[id].index_axis() + 1));
}

Addressing RowKernelBuilder::indexed_by(int id) {
  const ir::Instruction user = program_[id];
  const int index = user.operands[user.kind == ir::Kind::gather ? 1 : kIndex];
  const int axis = user.index_axis();
  const int input =
      axis == 0
          ? flat_input_for(index)
          : input_for(memory_.row_numbers(index, program_[user.operands[0]].type.sizes[axis]));
  for (int step = 0; step < code_.size(); ++step) {
    const RowInstruction& other = (*this)[step];
    if (other.kind == Kind::index && other.number == input) return {Access::indexed, step};
  }
  const int step = append(Kind::index, kernel_.inputs[input].type, {}, {});
  (*this)[step].number = input;
  return {Access::indexed, step};
}

int RowKernelBuilder::input_for(Buffer buffer) {
  std::vector<Buffer>& inputs = kernel_.inputs;
  const int number = int(std::ranges::find(inputs, buffer) - inputs.begin());
  if (number == std::ssize(inputs)) inputs.push_back(std::move(buffer));
  return number;
}

// Reshapes of one tensor then make one input.
int RowKernelBuilder::flat_input_for(int id) {
  Buffer buffer = memory_.buffer_of(id);
  buffer.shape = {ir::product(buffer.shape)};
  return input_for(std::move(buffer));
}

int RowKernelBuilder::view(int operand, const Shape& row) {
  if ((*this)[operand].shape == row) return operand;
  require((*this)[operand].shape.count() == row.count(), "cannot view ", (*this)[operand].shape,
          " as ", row);
  const int step = append(Kind::view, (*this)[operand].type, {operand}, row);
  (*this)[step].strides = broadcast_strides(row, row.rank());
  return step;
}

int RowKernelBuilder::expand(int operand, const Shape& row) {
  const Shape source = (*this)[operand].shape;
  if (source.count() == row.count()) return view(operand, row);
  const int step = append(Kind::view, (*this)[operand].type, {operand}, row);
  (*this)[step].strides = broadcast_strides(source, row.rank());
  return step;
}

int RowKernelBuilder::append(Kind kind, DType type, std::vector<int> steps, const Shape& row) {
  RowInstruction step;
  step.kind = kind;
  step.type = type;
  step.operands = std::move(steps);
  step.shape = row;
  return append(std::move(step));
}

int RowKernelBuilder::append(RowInstruction instruction) {
  std::vector<RowInstruction>& steps = code_.instructions;
  steps.push_back(std::move(instruction));
  loads_ += steps.back().kind == Kind::load || steps.back().kind == Kind::index;
  require(steps.size() <= kMaxRowInstructions, "more than ", kMaxRowInstructions, " instructions");
  require(loads_ <= kMaxLoads, "more than ", kMaxLoads, " indices and loads");
  return int(steps.size()) - 1;
}

Shape RowKernelBuilder::fixed(std::span<const ir::Size> sizes) {
  Shape shape;
  for (const ir::Size& size : sizes) shape.push_back(solver_.fix(size).value());
  return shape;
}

Shape RowKernelBuilder::row_of(const ir::Type& type, const Tiling& tiling) {
  return fixed(std::span(type.sizes).subspan(leading_axes(type, tiling.rows).value()));
}

}  // namespace ortweld::passes

#include <algorithm>

#include "cpu/interpreter/bytecode.h"
#include "cpu/interpreter/tables.h"

namespace ortweld::cpu {
namespace {

// Whether it is a float that has just been rounded to bf16, or widened from it.
bool holds_bf16(const Graph& graph, const Value& value) {
  const Convert* convert = value.as<Convert>();
  if (convert == nullptr || value.type != DType::f32) return false;
  return convert->to == DType::bf16 || graph[value.operands[0]].type == DType::bf16;
}

}  // namespace

int Graph::add(Value value) {
  if (!value.operands.empty() && !value.as<Output>() && !value.as<Sample>() && !value.as<Lookup>())
    value.is_uniform =
        std::ranges::all_of(value.operands, [&](int k) { return values[k].is_uniform; });
  values.push_back(std::move(value));
  return size() - 1;
}

int Graph::constant(DType type, uint64_t bits) {
  return add(
      {.operation = Constant{bits}, .type = wide_type(type), .width = 1, .is_uniform = true});
}

int Graph::load(Load load, DType stored, bool is_uniform) {
  const int width = load.row_width;
  return add(
      {.operation = std::move(load), .type = stored, .width = width, .is_uniform = is_uniform});
}

void Graph::output(int id) {
  results.push_back(add({Output{int(results.size())}, values[id].type, values[id].width, {id}, 0}));
}

int Graph::apply(Opcode opcode, std::vector<int> operands) {
  const OpcodeInfo& info = info_of(opcode);
  const Value& first = values[operands[0]];
  Apply apply{opcode, holds_bf16(*this, first) ? tabulated(opcode) : nullptr};
  if (apply.loop == nullptr) apply.loop = simd().elementwise.apply(opcode, first.type);
  const DType type = info.gives_bool ? DType::boolean : first.type;
  return add({apply, type, first.width, std::move(operands), info.cost});
}

int Graph::elementwise(const Instruction& instruction, DType from, std::vector<int> operands) {
  if (instruction.kind == Kind::apply) return apply(instruction.opcode, std::move(operands));
  const ElementwiseLoops& loops = simd().elementwise;
  const DType type = instruction.type;
  const int width = values[operands[0]].width;
  if (instruction.has_sides()) {
    const Select select{loops.select(wide_type(type)), std::nullopt};
    return add({select, wide_type(type), width, std::move(operands)});
  }
  const bool converts = wide_type(from) != type && (from != type || instruction.saturate);
  if (instruction.kind != Kind::cast || !converts) return operands[0];
  Convert cast{type, loops.cast(wide_type(from), type, instruction.saturate)};
  if (wide_type(from) == DType::f32 && type == DType::bf16) cast.loop = simd().blocks.round_to_bf16;
  return add({cast, wide_type(type), width, std::move(operands)});
}

int Graph::move(std::vector<Move::Element> elements) {
  // A move of a view reads what that views. A concatenation is not looked through, since a move
  // from several operands costs more than one from a single operand.
  std::vector<int> operands;
  bool is_identity = true;
  for (int k = 0; k < std::ssize(elements); ++k) {
    auto& [operand, index] = elements[k];
    const Value& from = values[operand];
    if (from.as<Move>() && from.operands.size() == 1) {
      operand = from.operands[0];
      index = from.as<Move>()->elements[index].index;
    }
    const auto known = std::ranges::find(operands, operand) - operands.begin();
    if (known == std::ssize(operands)) operands.push_back(operand);
    operand = int(known);
    is_identity &= operand == 0 && index == k;
  }
  const int width = int(elements.size());
  const Value& first = values[operands[0]];
  if (is_identity && width == first.width) return operands[0];
  return add({Move{std::move(elements)}, first.type, width, std::move(operands)});
}

int Graph::view(int id, std::span<const int> indices) {
  std::vector<Move::Element> elements;
  for (int index : indices) elements.push_back({id, index});
  return move(std::move(elements));
}

int Graph::widen(int id) {
  const Value& stored = values[id];
  if (!is_narrow(stored.type)) return id;
  const Convert widening{DType::f32, simd().elementwise.widen(stored.type)};
  return add({widening, DType::f32, stored.width, {id}});
}

int Graph::narrow(int id, DType stored) {
  if (!is_narrow(stored)) return id;
  Convert narrowing{stored, simd().elementwise.narrow(stored)};
  // A narrowing to 16 bits can round, and so take the place of a cast before it.
  const Convert* cast = values[id].as<Convert>();
  if (cast && cast->to == stored && size_of(stored) == 2) {
    const int exact = values[id].operands[0];
    if (values[exact].type == DType::f32) {
      id = exact;
      if (stored == DType::bf16) narrowing.loop = simd().blocks.narrow_to_bf16;
    }
  }
  return add({narrowing, stored, values[id].width, {id}});
}

int Graph::before_widening(int id) const {
  const Value& value = values[id];
  return value.as<Convert>() && is_narrow(values[value.operands[0]].type) ? value.operands[0] : id;
}

bool Graph::is_elementwise(int id) const {
  if (const Sample* sample = values[id].as<Sample>()) return sample->channels == 1;
  return values[id].as<Apply>() || values[id].as<Convert>() || values[id].as<Select>();
}

bool Graph::is_scalar(int id) const {
  const Value& value = values[id];
  if (value.width == 1) return value.is_uniform;
  return value.as<Move>() && value.operands.size() == 1 && is_scalar(value.operands[0]);
}

}  // namespace ortweld::cpu

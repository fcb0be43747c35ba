#include "core/program.h"

#include <algorithm>
#include <utility>

namespace ortweld {
namespace {

// Copies instructions into a new program, renumbering their operands.
struct Rebuilder {
  explicit Rebuilder(const Program& source) : new_ids(source.size(), -1) {
    result.input_types = source.input_types;
  }

  int append(Instruction instruction) {
    result.instructions.push_back(std::move(instruction));
    return result.size() - 1;
  }

  void copy(int id, Instruction instruction) {
    for (int& operand : instruction.operands) operand = new_ids[operand];
    new_ids[id] = append(std::move(instruction));
  }

  int cast(int new_id, DType to) {
    return append({.kind = Kind::cast, .type = to, .operands = {new_id}});
  }

  Program result;
  std::vector<int> new_ids;
};

bool upcast(DType storage, DType type, const char* what, size_t position) {
  if (type == DType::f16 && storage == DType::f32) return true;
  require(stores(storage, type), what, " ", position, " is ", storage, ", but the program has ",
          type);
  return false;
}

std::vector<bool> needed_by(const Program& program, std::span<const int> results) {
  std::vector<bool> needed(program.size());
  for (int id : results) needed[id] = true;
  for (int id = program.size() - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    for (int operand : program[id].operands) needed[operand] = true;
  }
  return needed;
}

}  // namespace

Program Program::slice(std::span<const int> results) const {
  const std::vector<bool> live = needed_by(*this, results);
  Rebuilder rebuilder(*this);
  for (int id = 0; id < size(); ++id) {
    if (live[id]) rebuilder.copy(id, instructions[id]);
  }
  for (int id : results) rebuilder.result.outputs.push_back(rebuilder.new_ids[id]);
  return rebuilder.result;
}

int Program::cost(std::span<const int> results) const {
  const std::vector<bool> needed = needed_by(*this, results);
  int total = 0;
  for (int id = 0; id < size(); ++id) {
    if (needed[id]) total += instructions[id].cost();
  }
  return total;
}

Program Program::given(std::span<const int> values) const {
  Program rest = *this;
  for (int id : values) {
    rest.instructions[id] = {.type = instructions[id].type, .number = int(rest.input_types.size())};
    rest.input_types.push_back(instructions[id].type);
  }
  return rest.slice(outputs);
}

Program Program::resolve(std::span<const StrategyChoice> choices) const {
  Program resolved = *this;
  for (Instruction& select : resolved.instructions) {
    if (select.strategy != Strategy::automatic) continue;
    // A side costs what the program would save without it.
    const int whole = resolved.cost(outputs), condition = select.operands[0];
    int sides = 0;
    for (int& side : std::span(select.operands).subspan(1)) {
      const int original = std::exchange(side, condition);
      sides += whole - resolved.cost(outputs);
      side = original;
    }
    const auto reached = [&](const StrategyChoice& choice) { return sides >= choice.least_cost; };
    select.strategy = std::ranges::find_if(choices, reached)->strategy;
  }
  return resolved;
}

Program Program::decide(int condition, bool taken) const {
  Program decided = *this;
  Instruction& choice = decided.instructions[condition];
  choice = {.kind = Kind::cast, .type = choice.type, .operands = {choice.operands[taken ? 1 : 2]}};
  return decided.slice(outputs);
}

Program Program::adapt(std::span<const DType> input_storage,
                       std::span<const DType> output_storage) const {
  require(input_storage.size() == input_types.size() && output_storage.size() == outputs.size(),
          "the node has ", input_storage.size(), " inputs and ", output_storage.size(),
          " outputs, but its program has ", input_types.size(), " and ", outputs.size());
  Rebuilder rebuilder(*this);
  for (int id = 0; id < size(); ++id) {
    Instruction instruction = instructions[id];
    const int position = instruction.number;
    const bool widened = instruction.kind == Kind::input &&
                         upcast(input_storage[position], instruction.type, "input", position);
    if (widened) instruction.type = rebuilder.result.input_types[position] = DType::f32;
    rebuilder.copy(id, instruction);
    if (widened) rebuilder.new_ids[id] = rebuilder.cast(rebuilder.new_ids[id], DType::f16);
  }
  for (size_t k = 0; k < outputs.size(); ++k) {
    const int id = rebuilder.new_ids[outputs[k]];
    const bool widened = upcast(output_storage[k], instructions[outputs[k]].type, "output", k);
    rebuilder.result.outputs.push_back(widened ? rebuilder.cast(id, DType::f32) : id);
  }
  return rebuilder.result.slice(rebuilder.result.outputs);
}

}  // namespace ortweld

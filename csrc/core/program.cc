#include "core/program.h"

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

}  // namespace

Program Program::slice(std::span<const int> results) const {
  std::vector<bool> live(size());
  for (int id : results) live[id] = true;
  for (int id = size() - 1; id >= 0; --id) {
    if (!live[id]) continue;
    for (int operand : instructions[id].operands) live[operand] = true;
  }
  Rebuilder rebuilder(*this);
  for (int id = 0; id < size(); ++id) {
    if (live[id]) rebuilder.copy(id, instructions[id]);
  }
  for (int id : results) rebuilder.result.outputs.push_back(rebuilder.new_ids[id]);
  return rebuilder.result;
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

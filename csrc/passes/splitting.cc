#include "passes/splitting.h"

#include <algorithm>
#include <map>

#include "passes/grouped_kernel.h"
#include "passes/layout.h"

namespace ortweld::passes {
namespace {

bool splits_first_axis(const ir::Program& program, const ir::Instruction& reshape) {
  if (reshape.kind != ir::Kind::reshape) return false;
  const ir::Sizes &from = program[reshape.operands[0]].type.sizes, &to = reshape.type.sizes;
  if (from.empty() || to.size() != from.size() + 1) return false;
  const bool keeps_others = std::equal(from.begin() + 1, from.end(), to.begin() + 2);
  // Beside a 0, a reshape may change the other sizes at will.
  return keeps_others && from[0] == to[0] * to[1] && !to[0].is_number() && to[1].is_number() &&
         to[1].factor > 1;
}

// Whether an operand has its reader's first axis, and is not broadcast along it.
bool has_first_axis(const ir::Type& operand, const ir::Type& reader) {
  return operand.rank() == reader.rank() && operand.sizes[0] == reader.sizes[0];
}

bool is_in_memory(const ir::Program& program, int id) {
  const int source = without_reshapes(program, id);
  return program[source].is_input() || is_grouped_product(program, source);
}

// The elementwise values that lead from memory to this one and nowhere else, or none.
std::vector<int> work_before(const ir::Program& program, int root, std::span<const int> readers) {
  std::vector<int> work, pending{root};
  while (!pending.empty()) {
    const int id = pending.back();
    pending.pop_back();
    if (is_in_memory(program, id)) continue;
    if (!program[id].is_elementwise() || readers[id] > 1) return {};
    work.push_back(id);
    for (int operand : program[id].operands) {
      if (has_first_axis(program[operand].type, program[id].type)) pending.push_back(operand);
    }
  }
  return work;
}

// For each value that is to be split, the two sizes in place of its first.
std::map<int, ir::Sizes> find_splits(const ir::Program& program) {
  std::vector<int> readers(program.size());
  for (const ir::Instruction& instruction : program.instructions) {
    for (int operand : instruction.operands) ++readers[operand];
  }
  for (int id : program.outputs) ++readers[id];
  std::map<int, ir::Sizes> splits;
  for (const ir::Instruction& reshape : program.instructions) {
    if (!splits_first_axis(program, reshape)) continue;
    for (int id : work_before(program, reshape.operands[0], readers))
      splits[id] = {reshape.type.sizes[0], reshape.type.sizes[1]};
  }
  return splits;
}

ir::Type split(ir::Type type, const ir::Sizes& first) {
  type.sizes.erase(type.sizes.begin());
  type.sizes.insert(type.sizes.begin(), first.begin(), first.end());
  return type;
}

}  // namespace

ir::Program split_early(const ir::Program& program) {
  const std::map<int, ir::Sizes> splits = find_splits(program);
  ir::Program result{.size_names = program.size_names};
  const auto append = [&](ir::Instruction instruction) {
    result.instructions.push_back(std::move(instruction));
    return result.size() - 1;
  };
  std::vector<int> new_ids;
  for (int id = 0; id < program.size(); ++id) {
    ir::Instruction instruction = program[id];
    const bool is_split = splits.contains(id);
    for (int& operand : instruction.operands) {
      const ir::Type& type = program[operand].type;
      const bool is_whole =
          is_split && !splits.contains(operand) && has_first_axis(type, instruction.type);
      operand = new_ids[operand];
      if (is_whole) operand = append({ir::Kind::reshape, split(type, splits.at(id)), {operand}});
    }
    if (is_split) instruction.type = split(instruction.type, splits.at(id));
    new_ids.push_back(append(std::move(instruction)));
  }
  for (int id : program.outputs) result.outputs.push_back(new_ids[id]);
  return result;
}

}  // namespace ortweld::passes

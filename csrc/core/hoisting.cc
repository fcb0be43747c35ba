#include "core/hoisting.h"

#include <algorithm>

namespace ortweld {

std::vector<int> values_to_hoist(const Program& program, const ProgramShapes& shapes,
                                 int64_t launch_cost) {
  constexpr int kMinRepeats = 2, kMinCost = 4;
  const int64_t count = shapes.outputs[0].count();
  const auto is_broadcast = [&](int64_t size) { return size > 1 && size <= count / kMinRepeats; };
  if (std::ranges::none_of(shapes.counts, is_broadcast)) return {};

  // A value that needs a reduction stays, or the reduction would be made twice.
  std::vector<bool> can_move(program.size()), is_wanted(program.size());
  for (int id = 0; id < program.size(); ++id) {
    const Instruction& instruction = program[id];
    can_move[id] = instruction.kind != Kind::reduce && shapes.counts[id] <= count / kMinRepeats &&
                   std::ranges::all_of(instruction.operands, [&](int k) { return can_move[k]; });
    if (shapes.counts[id] != count) continue;
    for (int operand : instruction.operands) is_wanted[operand] = true;
  }
  std::vector<int> hoisted;
  for (int id = 0; id < program.size(); ++id) {
    if (!can_move[id] || !is_wanted[id] || !is_broadcast(shapes.counts[id])) continue;
    const int cost = program.cost({&id, 1});
    if (cost >= kMinCost && count - shapes.counts[id] > launch_cost / cost) hoisted.push_back(id);
  }
  return hoisted;
}

}  // namespace ortweld

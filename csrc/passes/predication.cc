#include "passes/predication.h"

#include <algorithm>

#include "ir/builder.h"
#include "passes/schedules.h"

namespace ortweld::passes {
namespace {

bool is_in_memory(const ir::Instruction& value) { return value.is_input() || value.is_move(); }

class PartBuilder {
 public:
  explicit PartBuilder(const ir::Program& program)
      : program_(program), builder_(program.size_names) {}

  int input(int id) {
    sources_.push_back(id);
    return builder_.input({program_[id].type.element});
  }

  // A select broadcasts its sides, so `skips_broadcasts` can leave that to it.
  int copy(int root, bool skips_broadcasts) {
    std::vector<bool> is_needed(root + 1);
    is_needed[root] = true;
    for (int id = root; id >= 0; --id) {
      if (!is_needed[id] || is_in_memory(program_[id])) continue;
      for (int operand : program_[id].operands) is_needed[operand] = true;
    }
    std::vector<int> copies(root + 1);
    for (int id = 0; id <= root; ++id) {
      if (!is_needed[id]) continue;
      ir::Instruction instruction = program_[id];
      for (int& operand : instruction.operands) operand = copies[operand];
      if (is_in_memory(instruction)) {
        copies[id] = input(id);
      } else if (skips_broadcasts && instruction.kind == ir::Kind::broadcast) {
        copies[id] = instruction.operands[0];
      } else {
        copies[id] = builder_.append(std::move(instruction));
      }
    }
    return copies[root];
  }

  ir::Builder& builder() { return builder_; }
  Part finish(int result) { return {builder_.finish({result}), std::move(sources_)}; }

 private:
  const ir::Program& program_;
  ir::Builder builder_;
  std::vector<int> sources_;
};

}  // namespace

Part part_between_moves(const ir::Program& program, int id) {
  PartBuilder part(program);
  return part.finish(part.copy(id, false));
}

std::optional<Part> predicated(const ir::Program& program) {
  const ir::Instruction& scatter = program[program.outputs[0]];
  if (program.outputs.size() > 1 || scatter.kind != ir::Kind::masked_scatter) return std::nullopt;
  const int start = scatter.operands[0];
  const int mask = scatter.operands[2];
  const auto fits = [&](const ir::Instruction& each) {
    if (each.kind == ir::Kind::compact)
      return each.operands[1] == mask && each.index_axis() == 0 && !each.flags.contains("number");
    if (each.kind == ir::Kind::broadcast) return each.operands.size() == 2;
    return &each == &scatter || each.kind == ir::Kind::input || is_pointwise(each);
  };
  if (!std::ranges::all_of(program.instructions, fits)) return std::nullopt;

  PartBuilder part(program);
  const int condition = part.input(mask);
  const int otherwise = part.input(start);
  const int chosen = part.copy(scatter.operands[1], true);
  return part.finish(part.builder().select(condition, chosen, otherwise, Strategy::automatic));
}

}  // namespace ortweld::passes

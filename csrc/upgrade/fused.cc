// Fused carried the IR's elementwise instructions, without shapes.
#include "ir/text.h"
#include "upgrade/upgrade.h"

namespace ortweld::upgrade {
namespace {

ir::Instruction parse_elementwise(Words& words, int defined) {
  const std::string_view name = words.next();
  const DType type = parse_type(words.next());
  if (name == "scalar") {
    const int operand = words.value(defined);
    const int rank = parse_number<int>(words.next());
    require(rank >= 0 && rank <= ir::kMaxRank, "bad rank");
    return {ir::Kind::reshape, {type, ir::Sizes(rank, 1), false}, {operand}};
  }
  const ir::Instruction instruction = ir::parse_instruction(name, {type}, words, defined);
  const bool is_known = instruction.is_elementwise() || name == "input" || name == "const" ||
                        name == "if" || (name == "reduce" && instruction.axes.empty());
  if (!is_known) fail("unknown instruction ", excerpt(name));
  return instruction;
}

}  // namespace

ir::Program elementwise_program(std::string_view text) {
  ir::Builder builder;
  return ir::parse_program(text, kFirstVersion, builder, parse_elementwise);
}

NodeProgram fused(const Node& node) {
  return with_inputs_in_order(elementwise_program(node.required_text("program")), node);
}

}  // namespace ortweld::upgrade

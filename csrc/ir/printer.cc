#include <charconv>

#include "core/scatter_job.h"
#include "ir/text.h"

namespace ortweld::ir {
namespace {

// The shortest text that is read back as the same number.
std::string show_constant(const Instruction& constant) {
  return visit_type(constant.type.element, [&](auto tag) {
    using T = Wide<decltype(tag)>;
    const T number = bit_cast<T>(BitsOf<T>(constant.bits));
    if constexpr (kFloating<T>) {
      char text[32];
      return std::string(text, std::to_chars(text, std::end(text), double(number)).ptr);
    } else {
      return concat(int64_t(number));
    }
  });
}

std::string show_values(std::span<const int> ids) {
  std::string text;
  for (int id : ids) text += concat(" %", id);
  return text;
}

std::string show_scatter(const Instruction& scatter) {
  const ScatterMode& mode = scatter.scatter;
  const std::span<const int> operands = scatter.operands;
  std::string text =
      concat(show_values(operands.first(3)), " ", kReductionNames[int(mode.reduction)]);
  if (mode.broadcasts_index) text += " broadcast";
  if (mode.divides) text += mode.counts_index ? " divide once" : " divide";
  if (mode.reset) text += concat(" reset ", kReductionNames[int(*mode.reset)], " %", operands[3]);
  if (mode.has_plan) text += concat(" plan", show_values(operands.last(2)));
  if (!scatter.axes.empty()) text += concat(" axis ", scatter.axes[0]);
  return text;
}

std::string show_arguments(const Instruction& instruction) {
  if (instruction.kind == Kind::constant) return concat(" ", show_constant(instruction));
  if (instruction.kind == Kind::scatter) return show_scatter(instruction);
  if (instruction.is_grouped_dot()) {
    const std::span<const int> operands = instruction.operands;
    return concat(show_values(operands.first(2)), " by %", operands[2]);
  }
  std::string text = show_values(instruction.operands);
  if (instruction.saturate) text += " saturate";
  if (instruction.strategy != Strategy::automatic) {
    text += concat(" ", kStrategyNames[int(instruction.strategy)]);
  }
  if (instruction.kind == Kind::reduce) text += concat(" ", kFoldNames[int(instruction.fold)]);
  for (int axis : instruction.axes) text += concat(" ", axis);
  for (int64_t number : instruction.numbers) text += concat(" ", number);
  for (const std::string& flag : instruction.flags) text += concat(" ", flag);
  if (instruction.kind == Kind::slice) {
    const auto [start, count, step] = instruction.range;
    text += concat(" ", start, " ", count);
    if (step != 1) text += concat(" ", step);
  }
  return text;
}

}  // namespace

std::string show_size(const Size& size, std::span<const std::string> names) {
  if (!size.is_known()) return "?";
  std::string text = size.factor != 1 || size.names.empty() ? concat(size.factor) : "";
  for (int name : size.names) text += concat(text.empty() ? "" : "*", names[name]);
  return text;
}

std::string show_shape(const Type& type, std::span<const std::string> names) {
  std::string text;
  for (const Size& size : type.sizes)
    text += concat(text.empty() ? "" : ",", show_size(size, names));
  if (type.is_open) text += text.empty() ? "..." : ",...";
  return concat('[', text, ']');
}

std::string print(const Program& program) {
  std::string text = concat("ortweld ", kVersion, "\n");
  for (int id = 0; id < program.size(); ++id) {
    const Instruction& instruction = program[id];
    const Type& type = instruction.type;
    text += concat("%", id, " = ", instruction.name(), " ", type.element);
    const bool is_plain =
        type.sizes.empty() && (type.is_open || instruction.kind == Kind::constant);
    if (!is_plain) text += show_shape(type, program.size_names);
    text += show_arguments(instruction) + "\n";
  }
  return text + "output" + show_values(program.outputs);
}

}  // namespace ortweld::ir

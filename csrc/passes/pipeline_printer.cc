#include "ir/text.h"
#include "passes/partition.h"

namespace ortweld::passes {
namespace {

std::string_view name_of_step(const RowInstruction& step) {
  switch (step.kind) {
    case Kind::apply:
      return info_of(step.opcode).name;
    case Kind::fold:
      return kFoldNames[int(step.fold)];
    case Kind::constant:
      return "const";
    case Kind::cast:
      return "cast";
    case Kind::select:
      return "select";
    case Kind::index:
      return "index";
    case Kind::load:
      return "load";
    case Kind::view:
      return "view";
    case Kind::concat:
      return "concat";
    case Kind::matmul:
      return "matmul";
    case Kind::sample:
      return "sample";
    default:
      return "segment";
  }
}

std::string show_place(const Addressing& at) {
  if (at.access == Access::indexed) return concat(" at %", at.index);
  if (at.access == Access::repeated) return " repeated";
  if (at.access == Access::cyclic) return " cyclic";
  return at.access == Access::position ? "" : " shared";
}

std::string show_step(const RowInstruction& step, const Kernel& kernel) {
  std::string text = concat(name_of_step(step), " ", step.type, step.shape);
  for (int operand : step.operands) text += concat(" %", operand);
  if (step.kind == Kind::index || step.kind == Kind::load) {
    const int tensor = kernel.inputs[step.number].tensor;
    text += tensor == Buffer::kZeros ? " zeros" : concat(" t", tensor);
  }
  return text + show_place(step.at);
}

}  // namespace

std::string print(const Pipeline& pipeline, std::span<const std::string> size_names) {
  std::string text;
  for (size_t k = 0; k < pipeline.tensors.size(); ++k) {
    ir::Type type = pipeline.tensors[k];
    for (ir::Size& size : type.sizes) size = pipeline.solver.resolve(size);
    text += concat("t", k, ": ", type.element, ir::show_shape(type, size_names), "\n");
  }
  for (const Kernel& kernel : pipeline.kernels) {
    if (!std::holds_alternative<RowProgram>(kernel.code)) {
      constexpr std::string_view kNames[] = {"row", "flat", "numbering", "grouped", "selection"};
      text += concat(kNames[kernel.code.index()], " kernel for t", kernel.results[0], "\n");
      continue;
    }
    const RowProgram& program = std::get<RowProgram>(kernel.code);
    const ir::Size positions = pipeline.solver.resolve(kernel.positions);
    text += concat("kernel over ", ir::show_size(positions, size_names), "\n");
    for (int step = 0; step < program.size(); ++step) {
      text += concat("  %", step, " = ", show_step(program[step], kernel), "\n");
    }
    for (size_t k = 0; k < program.stores.size(); ++k) {
      const Store& store = program.stores[k];
      text += concat("  store %", store.value, " t", kernel.results[k], show_place(store.at), "\n");
    }
  }
  return text;
}

}  // namespace ortweld::passes

#include "passes/specialize.h"

#include "ir/shapes.h"

namespace ortweld::passes {
namespace {

bool is_one_name(const ir::Size& size) { return size.factor == 1 && size.names.size() == 1; }

// Each size keeps the name that an input gave it, if any did.
std::vector<std::string> name_sizes(const ir::Program& original, const Specialized& result) {
  std::vector<std::string> names;
  for (int name = 0; name < result.solver.name_count(); ++name) names.push_back(concat("s", name));
  for (int id : original.inputs()) {
    const ir::Sizes& claimed = original[id].type.sizes;
    for (size_t axis = 0; axis < claimed.size(); ++axis) {
      const ir::Size& size = result.program[id].type.sizes[axis];
      if (!is_one_name(size) || !is_one_name(claimed[axis])) continue;
      names[size.names[0]] = original.size_names[claimed[axis].names[0]];
    }
  }
  return names;
}

Specialized specialize_with(ir::SizeSolver start, const ir::Program& program,
                            std::span<const Shape> shapes) {
  Specialized result{program, std::move(start)};
  ir::SizeSolver& solver = result.solver;
  std::vector<ir::Instruction>& instructions = result.program.instructions;
  ir::ShapeInference inference(solver, program.size_names, true);
  auto shape = shapes.begin();
  for (ir::Instruction& instruction : instructions) {
    if (instruction.is_input()) {
      shape->count();  // rejects negative and absurd sizes
      ir::Type found{.is_open = false};
      for (int64_t size : *shape++) found.sizes.push_back(solver.fresh(size));
      instruction.type = inference.settle(instruction.type, found);
    } else {
      instruction.type = inference.infer(instruction, instructions);
    }
  }
  for (ir::Instruction& instruction : instructions) {
    for (ir::Size& size : instruction.type.sizes) size = solver.resolve(size);
    if (instruction.kind == ir::Kind::reshape || instruction.kind == ir::Kind::broadcast) {
      instruction.operands.resize(1);
    }
  }
  result.program.size_names = name_sizes(program, result);
  return result;
}

// A released Rows node claims no shapes. But it reshapes what it reads, and any tensor that fits
// such a reshape leads to the same device code.
ir::Program with_likely_claims(ir::Program program) {
  std::vector<ir::Type> likely;
  for (const ir::Instruction& each : program.instructions) likely.push_back(each.type);
  for (int id = program.size() - 1; id >= 0; --id) {
    ir::Instruction& each = program.instructions[id];
    if (likely[id].is_open) continue;
    if (each.is_input() && each.type.sizes.empty()) {
      each.type = {each.type.element, likely[id].sizes, false};
    }
    const bool is_expand = each.kind == ir::Kind::broadcast && each.operands.size() == 2;
    if (each.kind != ir::Kind::reshape && !is_expand) continue;
    const int source = each.operands[is_expand ? 1 : 0];
    if (program[source].type.is_open) likely[source] = likely[id];
  }
  return program;
}

}  // namespace

Specialized specialize(const ir::Program& program, std::span<const Shape> shapes) {
  return specialize_with(ir::SizeSolver(), program, shapes);
}

Specialized specialize_ahead(const ir::Program& program) {
  const ir::Program likely = with_likely_claims(program);
  return specialize_with(ir::SizeSolver(true), likely, example_shapes(likely));
}

std::vector<Shape> example_shapes(const ir::Program& program) {
  constexpr int64_t kExample = 2;
  const std::vector<int64_t> values(program.size_names.size(), kExample);
  std::vector<Shape> shapes;
  for (int id : program.inputs()) {
    Shape& shape = shapes.emplace_back();
    for (const ir::Size& size : program[id].type.sizes) {
      shape.push_back(size.is_known() ? size.evaluate(values) : kExample);
    }
  }
  return shapes;
}

}  // namespace ortweld::passes

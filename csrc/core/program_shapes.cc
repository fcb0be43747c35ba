#include "core/program_shapes.h"

#include <forward_list>

namespace ortweld {

ProgramShapes infer_shapes(const Program& program, std::span<const Tensor> inputs) {
  // Most values share an input's shape, so shapes are passed by pointer and seldom made.
  static const Shape kRankZero;
  std::forward_list<Shape> made;
  std::vector<const Shape*> shapes(program.size(), &kRankZero);
  ProgramShapes result;
  const auto give_up = [&](const auto&... parts) {
    result.problem = concat(parts...);
    return result;
  };

  for (int id = 0; id < program.size(); ++id) {
    const Instruction& instruction = program[id];
    const auto operand = [&](int k) -> const Shape& { return *shapes[instruction.operands[k]]; };
    if (instruction.kind == Kind::input) {
      shapes[id] = &inputs[instruction.number].shape;
    } else if (instruction.kind == Kind::reduce) {
      result.reductions.push_back(operand(0));
    } else if (instruction.kind == Kind::scalar || instruction.kind == Kind::condition) {
      if (operand(0).count() != 1) {
        return give_up("a condition must have one element, but has the shape ", operand(0));
      }
      if (instruction.kind == Kind::scalar) {
        shapes[id] = &made.emplace_front(size_t(instruction.number), int64_t(1));
      } else if (operand(1) == operand(2)) {
        shapes[id] = &operand(1);
      } else {
        return give_up("the sides of an if differ in shape");
      }
    } else {
      for (int k : instruction.operands) {
        if (shapes[id]->empty()) shapes[id] = shapes[k];
        if (shapes[k]->empty() || *shapes[k] == *shapes[id]) continue;
        std::optional<Shape> both = broadcast(*shapes[id], *shapes[k]);
        if (!both) return give_up("cannot broadcast ", *shapes[id], " with ", *shapes[k]);
        shapes[id] = &made.emplace_front(std::move(*both));
      }
    }
  }
  result.counts.reserve(shapes.size());
  for (const Shape* shape : shapes) result.counts.push_back(shape->count());
  for (int id : program.outputs) result.outputs.push_back(*shapes[id]);
  return result;
}

}  // namespace ortweld

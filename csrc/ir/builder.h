// Makes programs, and verifies each instruction as it comes. So every Program is well formed.
#pragma once

#include <map>

#include "ir/shapes.h"

namespace ortweld::ir {

class Builder {
 public:
  // The names are those that the instructions to come may use.
  explicit Builder(std::vector<std::string> size_names = {}) {
    program_.size_names = std::move(size_names);
  }
  Builder(const Builder&) = delete;

  // The size of this name.
  Size size(std::string_view name);

  // Gives the instruction's number. Its type gains what follows from its operands.
  int append(Instruction instruction);

  // Likewise, but an equal instruction that is already there serves instead.
  int add(Instruction instruction);

  // One for each kind. They `add`, and work out the element type.
  int input(Type type);
  int sizes(Sizes sizes, bool is_open = false);
  int constant(DType type, double number);
  int integer(DType type, int64_t number);
  int apply(Opcode opcode, std::vector<int> operands);
  int cast(int value, DType type, bool saturate = false);
  int select(int condition, int a, int b, Strategy strategy);
  int condition(int condition, int a, int b);
  int reshape(int value, Sizes sizes);
  int reshape_like(int value, int other);
  int claim(int value, Sizes leading);  // names a value's first sizes, or checks them
  int broadcast(int value, Sizes sizes);
  int broadcast_with(int value, int other);
  int transpose(int value, std::vector<int> axes);
  int slice(int value, int axis, SliceRange range);
  int concat(std::vector<int> pieces, int axis);
  int gather(int table, int index, int axis = 0);
  int scatter(std::vector<int> operands, ScatterMode mode, int axis = 0);
  int reduce(int value, Fold fold, std::optional<int> axis);
  int dot(int rows, int matrix);
  int grouped_dot(int rows, int matrices, int groups);
  int scan(int extent, int axis);
  int state(int scan, int initial, Type type, bool is_condition);
  int item(int scan, int tensor, int axis, int64_t skipped, int64_t step);
  int last(int state, int next);
  int stack(int scan, int value, int axis, bool is_reversed);
  // For the kinds whose attributes are `numbers`, or that have none.
  int emit(Kind kind, std::vector<int> operands, std::vector<int64_t> numbers);

  const Type& type(int id) const;
  const Program& program() const { return program_; }
  Program finish(std::vector<int> outputs) const;

 private:
  // An instruction whose elements are of its first operand's type.
  Instruction moving(Kind kind, std::vector<int> operands) const;

  Program program_;
  SizeSolver solver_;
  ShapeInference shapes_{solver_, program_.size_names, false};
  std::map<Instruction, int> known_;
};

}  // namespace ortweld::ir

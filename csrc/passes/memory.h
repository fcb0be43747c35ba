// The one way into memory for what a kernel cannot compute itself.
#pragma once

#include "passes/layout.h"
#include "passes/partition.h"

namespace ortweld::passes {

class Memory {
 public:
  virtual ~Memory() = default;

  // Where a value lies. If that is nowhere yet, an earlier kernel stores it.
  virtual Buffer buffer_of(int id) = 0;

  // Likewise for one entry of its last axis, which must be a number long.
  virtual Buffer column_of(int id, int64_t column) = 0;

  // For an index of an inner axis of this length: its rows, counted through the axes before.
  virtual Buffer row_numbers(int index, ir::Size length) = 0;

  // Whether a kernel should load the value, even if it could compute it.
  virtual bool is_stored(int id) const = 0;

  // Adds an instruction to the program, which moves the others.
  virtual int broadcast(int id, ir::Sizes sizes) = 0;
};

// For a kernel that reads a value through strides. The value is a reshape of the buffer, once that
// has its axes in this order. Without an order, the buffer has the value's own shape.
struct TransposedBuffer {
  Buffer buffer;
  std::vector<int> order;
};

inline TransposedBuffer before_transpose(const ir::Program& program, Memory& memory, int id) {
  const ir::Instruction source = program[without_reshapes(program, id)];
  if (source.kind != ir::Kind::transpose) return {memory.buffer_of(id)};
  return {memory.buffer_of(source.operands[0]), source.axes};
}

}  // namespace ortweld::passes

// Writes one row kernel, starting from its results.
#pragma once

#include <map>

#include "passes/layout.h"
#include "passes/memory.h"

namespace ortweld::passes {

// Numbers of the program's instructions are called `id`, and those of the kernel's `step`. The
// program grows while it is lowered, so its instructions are copied before they are used.
class RowKernelBuilder {
 public:
  RowKernelBuilder(const ir::Program& program, ir::SizeSolver& solver, Memory& memory,
                   ir::Size positions)
      : program_(program), solver_(solver), memory_(memory), kernel_{.positions = positions} {}

  // A value whose rows have no elements needs no store.
  void store(int id, int tensor, DType type);
  Kernel finish() {
    kernel_.code = std::move(code_);
    return std::move(kernel_);
  }

 private:
  int lower(int root, const Tiling& root_tiling);
  std::optional<std::vector<RowOperand>> operands_of(int id, const Tiling& tiling);
  int compute(int id, const Tiling& tiling, const std::vector<RowOperand>& operands);
  int load_broadcast(int id, const ir::Type& reader, const Tiling& tiling);
  int elementwise(const ir::Instruction& instruction, const Shape& row, std::vector<int> steps);
  int rearrange(const ir::Instruction& instruction, int axes, const Shape& row, int step);
  int reduce_nothing(const ir::Instruction& reduce, const Shape& row);
  int multiply(const ir::Instruction& dot, const Shape& row, int step);
  int sample(const ir::Instruction& sample, const Shape& row, int grid);
  int gather(int id);
  int look_up(int table, const Shape& row, int index_step);
  bool is_segment(int table, int index);

  // The updates and their destination, as a store or a segment has them.
  Store scatter(int id);
  Scatter reduction_of(int id);

  int load(int id, const Shape& row, const Addressing& at);
  // These two are of a gather or a scatter.
  Shape indexed_row(int id);
  Addressing indexed_by(int id);

  int input_for(Buffer buffer);
  int flat_input_for(int id);
  int view(int step, const Shape& row);
  int expand(int step, const Shape& row);
  int append(Kind kind, DType type, std::vector<int> steps, const Shape& row);
  int append(RowInstruction instruction);

  Shape fixed(std::span<const ir::Size> sizes);
  Shape row_of(const ir::Type& type, const Tiling& tiling);
  RowInstruction& operator[](int step) { return code_.instructions[step]; }

  const ir::Program& program_;
  ir::SizeSolver& solver_;
  Memory& memory_;
  Kernel kernel_;
  RowProgram code_;
  int loads_ = 0;
  std::map<std::pair<int, Tiling>, int> steps_;
  std::map<int, int> segments_;  // by scatter
};

}  // namespace ortweld::passes

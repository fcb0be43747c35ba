#include "passes/grouped_kernel.h"

#include <algorithm>

#include "passes/layout.h"

namespace ortweld::passes {
namespace {

// Whether a broadcast only repeats each run of `width` elements, some times in succession.
bool repeats_runs(ir::Sizes from, ir::Sizes to, const ir::Size& width) {
  from.insert(from.begin(), to.size() - from.size(), 1);
  for (ir::Size run; run != width; from.pop_back(), to.pop_back()) {
    if (to.empty() || from.back() != to.back()) return false;
    run = run * to.back();
  }
  const auto first_repeated = std::ranges::mismatch(from, to).in1;
  return ir::product({first_repeated, from.end()}) == 1;
}

// The smallest value whose runs of `width` elements, each repeated, make this one in that shape.
int without_repeats(const ir::Program& program, Memory& memory, int id, const ir::Sizes& shape,
                    const ir::Size& width) {
  if (!repeats_runs(program[id].type.sizes, shape, width)) return memory.broadcast(id, shape);
  for (id = without_reshapes(program, id); program[id].kind == ir::Kind::broadcast;) {
    const int source = program[id].operands[0];
    if (!repeats_runs(program[source].type.sizes, program[id].type.sizes, width)) break;
    id = without_reshapes(program, source);
  }
  return id;
}

bool gathers_runs(const ir::Instruction& value, const ir::Program& program, const ir::Size& width) {
  if (value.kind != ir::Kind::gather || value.index_axis() != 0) return false;
  return ir::product(std::span(program[value.operands[0]].type.sizes).subspan(1)) == width;
}

const ir::Instruction& before_rounding(const ir::Program& program, int id) {
  const bool is_cast = program[id].kind == ir::Kind::cast;
  return program[is_cast ? without_reshapes(program, program[id].operands[0]) : id];
}

}  // namespace

bool is_grouped_product(const ir::Program& program, int id) {
  const ir::Instruction& dot = before_rounding(program, id);
  if (!dot.is_grouped_dot()) return false;
  return &dot == &program[id] || program[id].type.element == program[dot.operands[1]].type.element;
}

// The program grows meanwhile, so its instructions are copied.
Kernel grouped_kernel(const ir::Program& program, Memory& memory, int id, int tensor, DType type) {
  const ir::Instruction dot = before_rounding(program, id);
  const ir::Instruction right = program[dot.operands[1]];
  const bool is_transposed =
      right.kind == ir::Kind::transpose && right.axes == std::vector{0, 2, 1};
  const ir::Size depth = right.type.sizes[1];
  const ir::Sizes positions(dot.type.sizes.begin(), dot.type.sizes.end() - 1);
  ir::Sizes all_rows = positions;
  all_rows.push_back(depth);

  const int groups = without_repeats(program, memory, dot.operands[2], positions, 1);
  const int rows = without_repeats(program, memory, dot.operands[0], all_rows, depth);
  const ir::Instruction left = program[rows];
  const bool gathers = gathers_runs(left, program, depth);
  Kernel kernel{GroupedDot{is_transposed, type}, ir::product(positions), {}, {tensor}};
  kernel.inputs.push_back(memory.buffer_of(gathers ? left.operands[0] : rows));
  kernel.inputs.push_back(memory.buffer_of(is_transposed ? right.operands[0] : dot.operands[1]));
  kernel.inputs.push_back(memory.buffer_of(groups));
  if (gathers) kernel.inputs.push_back(memory.buffer_of(left.operands[1]));
  return kernel;
}

}  // namespace ortweld::passes

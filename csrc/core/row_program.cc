#include "core/row_program.h"

namespace ortweld {

int64_t cost_of(const RowProgram& program, int id) {
  constexpr int kProductsPerAddition = 4;  // they stay in registers
  const RowInstruction& row = program[id];
  if (row.kind == Kind::sample) return 8 * row.size() + 30 * program[row.operands[0]].size();
  if (row.kind != Kind::matmul) return int64_t(row.size()) * greater(row.cost(), 1);
  return row.size() * ceil_div(program[row.operands[1]].shape[0], kProductsPerAddition);
}

std::vector<int> viewed_elements(const RowInstruction& view) {
  std::vector<int> elements(view.size());
  for (size_t k = 0; k < elements.size(); ++k) {
    int64_t element = view.offset, rest = int64_t(k);
    for (int d = view.shape.rank() - 1; d >= 0; --d) {
      element += rest % view.shape[d] * view.strides[d];
      rest /= view.shape[d];
    }
    elements[k] = int(element);
  }
  return elements;
}

bool repeats_each_element(const RowInstruction& view, int size) {
  if (view.size() % size != 0) return false;
  const std::vector<int> elements = viewed_elements(view);
  const int repeats = view.size() / size;
  for (int k = 0; k < std::ssize(elements); ++k) {
    if (elements[k] != k / repeats) return false;
  }
  return true;
}

}  // namespace ortweld

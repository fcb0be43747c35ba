#include "ops/row_inputs.h"

#include "ops/scatter_kernel.h"

namespace ortweld {
namespace {

// The number of positions that a load has rows for, unless it serves any number.
std::optional<int64_t> length_of_load(const RowInstruction& load, const Tensor& input) {
  if (load.at.access == Access::indexed) {
    require_table(input.shape, load.size(), "a gathered input");
    return std::nullopt;
  }
  const int64_t elements = input.shape.count(), rows = elements / load.size();
  require(elements % load.size() == 0 && (!load.is_shared() || rows == 1), "input ", load.number,
          " has the shape ", input.shape, ", but is loaded as ", load.shape);
  if (load.is_shared()) return std::nullopt;
  return Shape{rows, load.at.every}.count();
}

}  // namespace

int64_t count_positions(const RowProgram& program, std::span<const Tensor> inputs) {
  std::optional<int64_t> count;
  for (const RowInstruction& row : program.instructions) {
    std::optional<int64_t> length;
    if (row.kind == Kind::index) length = index_in(row, inputs[row.number]).length;
    if (row.kind == Kind::load) length = length_of_load(row, inputs[row.number]);
    if (!length || (*length == 1 && row.broadcasts)) continue;
    require(*length == count.value_or(*length), "input ", row.number, " has the length ", *length,
            ", but there are ", count.value_or(1), " positions");
    count = length;
  }
  return count.value_or(1);
}

RowIndex index_in(const RowInstruction& row, const Tensor& input) {
  RowIndex index{index_array(input), input.shape.count()};
  if (row.parts == 0) return index;
  require(input.shape.rank() > 0 && input.shape[0] == row.parts, "input ", row.number,
          " has the shape ", input.shape, ", not ", row.parts, " parts");
  index.length /= row.parts;
  index.entries.data =
      static_cast<char*>(input.data) + row.part * index.length * size_of(input.type);
  return index;
}

void require_table(const Shape& shape, int width, std::string_view what) {
  require(shape.rank() > 0 && shape.count(1) == width, what, " has the shape ", shape,
          ", but the program's rows have ", width, " elements");
  require(is_plannable(0, shape[0]), what, " has more than ", kMaxPlanSize, " rows");
}

}  // namespace ortweld

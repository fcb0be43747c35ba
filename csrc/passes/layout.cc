#include "passes/layout.h"

#include <algorithm>
#include <array>
#include <set>

namespace ortweld::passes {
namespace {

ir::Size leading_count(const ir::Type& type, int axes) {
  return ir::product(std::span(type.sizes).first(axes));
}

// For an operand that is broadcast to a result, whose first `axes` axes are tiled so.
std::optional<Tiling> broadcast_tiling(const ir::Type& operand, const ir::Type& result, int axes,
                                       const Tiling& tiling) {
  ir::Sizes sizes(result.rank() - operand.rank(), 1);
  sizes.insert(sizes.end(), operand.sizes.begin(), operand.sizes.end());
  const auto spans = [&](int first, int last) {
    const auto begin = sizes.begin();
    const bool has_all = std::equal(begin + first, begin + last, result.sizes.begin() + first);
    return has_all && ir::product({begin, begin + first}) == 1 &&
           ir::product({begin + last, begin + axes}) == 1;
  };
  const ir::Size rows = ir::product(std::span(sizes).first(axes));
  if (rows == 1 || spans(0, axes)) return Tiling::of(rows, tiling.access);
  for (int axis = 1; axis < axes; ++axis) {
    if (spans(0, axis) && tiling.access != Access::cyclic) return Tiling{rows, Access::repeated};
    if (spans(axis, axes) && tiling.access != Access::repeated) return Tiling{rows, Access::cyclic};
  }
  return std::nullopt;
}

bool keeps_leading_axes(const ir::Instruction& instruction, int axes) {
  if (instruction.is_grouped_dot()) return false;
  if (instruction.kind == ir::Kind::dot) return axes < instruction.type.rank();
  if (instruction.kind != ir::Kind::transpose) return axes <= instruction.axes[0];
  for (int axis = 0; axis < axes; ++axis) {
    if (instruction.axes[axis] != axis) return false;
  }
  return true;
}

// What a kernel over some positions would have to do for one value.
struct Survey {
  bool stores_first = false;  // an earlier kernel must store a part of it
  bool repeats_rows = false;
  bool has_large_rows = false;
  bool has_long_rows = false;  // they fit, but leave few positions to share among threads
  bool has_vectors = false;    // some row has several elements
};

Survey survey(const ir::Program& program, int root, const ir::Size& positions,
              const IsStored& is_stored) {
  Survey found;
  std::set<std::pair<int, Tiling>> seen;
  std::vector<std::pair<int, Tiling>> pending{{root, Tiling::of(positions)}};
  while (!pending.empty()) {
    const auto [id, tiling] = pending.back();
    pending.pop_back();
    if (!seen.emplace(id, tiling).second) continue;
    found.repeats_rows |= Addressing{tiling.access}.repeats_rows();
    const ir::Type& type = program[id].type;
    const int axes = leading_axes(type, tiling.rows).value();
    const ir::Size row = ir::product(std::span(type.sizes).subspan(axes));
    found.has_large_rows |= !row.is_number() || row.factor > kMaxRowSize;
    found.has_long_rows |= row.is_number() && row.factor > kMaxRowSize / 2;
    found.has_vectors |= row != 1;
    if (is_stored(id)) continue;
    const std::optional<std::vector<RowOperand>> operands = row_operands(program, id, tiling);
    found.stores_first |= !operands;
    for (const RowOperand& operand : operands.value_or(std::vector<RowOperand>{})) {
      found.stores_first |= !operand.tiling;
      if (operand.tiling) pending.emplace_back(operand.id, *operand.tiling);
    }
  }
  return found;
}

}  // namespace

std::optional<int> leading_axes(const ir::Type& type, const ir::Size& rows) {
  ir::Size count;
  for (int axes = 0; axes <= type.rank(); ++axes) {
    if (count == rows) return axes;
    if (axes < type.rank()) count = count * type.sizes[axes];
  }
  return std::nullopt;
}

std::optional<std::vector<RowOperand>> row_operands(const ir::Program& program, int id,
                                                    const Tiling& tiling) {
  const ir::Instruction& instruction = program[id];
  const int axes = leading_axes(instruction.type, tiling.rows).value();
  const auto type_of = [&](int k) -> const ir::Type& {
    return program[instruction.operands[k]].type;
  };
  std::vector<RowOperand> operands;
  switch (instruction.kind) {
    case ir::Kind::constant:
    case ir::Kind::apply:
    case ir::Kind::cast:
    case ir::Kind::select:
    case ir::Kind::broadcast:
      for (int operand : instruction.operands) {
        const ir::Type& type = program[operand].type;
        operands.push_back({operand, broadcast_tiling(type, instruction.type, axes, tiling)});
      }
      return operands;
    case ir::Kind::reshape:
      if (!leading_axes(type_of(0), tiling.rows)) return std::nullopt;
      return std::vector{RowOperand{instruction.operands[0], tiling}};
    case ir::Kind::transpose:
    case ir::Kind::slice:
    case ir::Kind::reduce:
    case ir::Kind::dot:
      if (!keeps_leading_axes(instruction, axes)) return std::nullopt;
      require(instruction.kind != ir::Kind::dot || type_of(1).rank() == 2,
              "a row kernel cannot multiply by a batch of matrices");
      return std::vector{RowOperand{instruction.operands[0], tiling}};
    case ir::Kind::concat:
      if (!keeps_leading_axes(instruction, axes)) return std::nullopt;
      for (int piece : instruction.operands) operands.push_back({piece, tiling});
      return operands;
    case ir::Kind::gather:
      if (instruction.computes_index && axes <= type_of(1).rank()) {
        return std::vector{RowOperand{instruction.operands[1], tiling}};
      }
      if (ir::product(type_of(1).sizes) != tiling.rows) return std::nullopt;
      if (Addressing{tiling.access}.repeats_rows()) return std::nullopt;
      return operands;
    case ir::Kind::sample:
      // A row has all the channels of some points of one image.
      if (axes == 4 || (axes == 0 && instruction.type.sizes[0] != 1)) return std::nullopt;
      if (Addressing{tiling.access}.repeats_rows()) return std::nullopt;
      return std::vector{RowOperand{instruction.operands[1], tiling}};
    default:
      return std::nullopt;
  }
}

int without_reshapes(const ir::Program& program, int id) {
  while (program[id].kind == ir::Kind::reshape) id = program[id].operands[0];
  return id;
}

int start_of(const ir::Program& program, int scatter) {
  const int start = without_reshapes(program, program[scatter].operands[0]);
  return program[start].kind == ir::Kind::broadcast ? program[start].operands[0] : start;
}

ir::Size update_count(const ir::Program& program, int scatter) {
  const ir::Type& updates = program[program[scatter].operands[1]].type;
  const ir::Type& index = program[program[scatter].operands[2]].type;
  return leading_count(updates.rank() > 0 ? updates : index, program[scatter].index_axis() + 1);
}

bool fits_rows(const ir::Program& program, int id, const ir::Size& positions,
               const IsStored& is_stored) {
  if (!leading_axes(program[id].type, positions)) return false;
  const Survey found = survey(program, id, positions, is_stored);
  return !found.stores_first && !found.has_large_rows && !found.has_long_rows &&
         !found.repeats_rows;
}

// The layout with the fewest faults. Among equals, more positions and shorter rows are better.
ir::Size choose_positions(const ir::Program& program, int id, const IsStored& is_stored) {
  const ir::Instruction& instruction = program[id];
  const ir::Type& type = instruction.type;
  if (instruction.kind == ir::Kind::scatter) return update_count(program, id);
  if (instruction.kind == ir::Kind::gather) {
    return ir::product(program[instruction.operands[1]].type.sizes);
  }
  ir::Size best = 1;
  std::optional<std::array<bool, 5>> fewest;
  for (int axes = type.rank(); axes > 0; --axes) {
    const ir::Size rows = leading_count(type, axes);
    if (!row_operands(program, id, Tiling::of(rows))) continue;
    const Survey found = survey(program, id, rows, is_stored);
    const std::array faults{found.has_long_rows, found.stores_first, found.has_large_rows,
                            !found.has_vectors, found.repeats_rows};
    if (!fewest || faults < *fewest) {
      fewest = faults;
      best = rows;
    }
  }
  return best;
}

}  // namespace ortweld::passes

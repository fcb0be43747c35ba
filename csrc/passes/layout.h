// Lays a specialized program's values out over a row kernel: a value's leading axes go along the
// kernel's positions, and the others form its row.
#pragma once

#include <functional>

#include "core/row_program.h"
#include "ir/program.h"

namespace ortweld::passes {

// How a value's rows meet the positions.
struct Tiling {
  ir::Size rows;
  Access access;  // position, repeated, cyclic, or shared if there is one row

  static Tiling of(const ir::Size& rows, Access access = Access::position) {
    return {rows, rows == 1 ? Access::shared : access};
  }
  auto operator<=>(const Tiling&) const = default;
};

// How many leading axes it takes, at the least, to make so many rows.
std::optional<int> leading_axes(const ir::Type& type, const ir::Size& rows);

// An operand that is computed along with its reader. It has no tiling if its rows would both
// repeat and come round again.
struct RowOperand {
  int id;
  std::optional<Tiling> tiling;
};

// Nothing if the instruction cannot work row by row under this tiling, and has to be in memory.
std::optional<std::vector<RowOperand>> row_operands(const ir::Program& program, int id,
                                                    const Tiling& tiling);

// The value that this one is a reshape of, or else itself.
int without_reshapes(const ir::Program& program, int id);

// What a scatter starts from, before any broadcast.
int start_of(const ir::Program& program, int scatter);

ir::Size update_count(const ir::Program& program, int scatter);

// Whether a kernel loads a value, and does not look at how it is made.
using IsStored = std::function<bool(int)>;

// Whether one kernel over so many positions computes the value from small rows, each of which
// serves one position or all.
bool fits_rows(const ir::Program& program, int id, const ir::Size& positions,
               const IsStored& is_stored);

// How many positions the kernel that stores this value should have.
ir::Size choose_positions(const ir::Program& program, int id, const IsStored& is_stored);

}  // namespace ortweld::passes

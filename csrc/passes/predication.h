// The two ways to run `y[mask] = f(x[mask])`, which is
//
//     %3 = compact f32 %x %mask 0
//     %4 = exp f32 %3
//     %5 = masked_scatter f32 %y %4 %mask
//
// As it stands, f is a program of its own between the moves. Where x, y and the mask have one
// shape, all of it is `select %mask (exp %x) %y`, whose strategy then suits the mask's density.
#pragma once

#include "ir/program.h"

namespace ortweld::passes {

// Part of a program. Each of its inputs stands for one of the whole program's values.
struct Part {
  ir::Program program;
  std::vector<int> sources;
};

// What computes this value from inputs and moves.
Part part_between_moves(const ir::Program& program, int id);

// The select, whose first sources are the mask and the start. Nothing if the program is not one
// masked scatter of elementwise work on rows that its own mask has chosen.
std::optional<Part> predicated(const ir::Program& program);

}  // namespace ortweld::passes

// Moves a reshape that splits the first axis up through the elementwise work before it:
//
//   reshape [T,8,C] (mul [8*T,C] a w)   ->   mul (reshape [T,8,C] a) (reshape [T,8,1] w)
//
// A kernel over T cannot compute values of 8*T rows, so that work would need a kernel of its own.
// Its operands must be in memory anyway, where any kernel can read them in either shape.
#pragma once

#include "ir/program.h"

namespace ortweld::passes {

// The program is specialized.
ir::Program split_early(const ir::Program& program);

}  // namespace ortweld::passes

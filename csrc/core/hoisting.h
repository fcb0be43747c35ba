// Finds the work of a program that would be repeated for every element that it is broadcast to.
#pragma once

#include "core/program_shapes.h"

namespace ortweld {

// The costly values that are much smaller than the outputs, all of which have one shape. Each would
// save more than `launch_cost` additions if it were computed first, at its own size.
std::vector<int> values_to_hoist(const Program& program, const ProgramShapes& shapes,
                                 int64_t launch_cost);

}  // namespace ortweld

// Fits a program to one run's shapes, and assumes no more about later runs than it has to.
#pragma once

#include "core/tensor.h"
#include "ir/program.h"

namespace ortweld::passes {

struct Specialized {
  // Every rank is known, and so is every size of 1. Sizes that must be equal are spelled alike, and
  // no instruction takes a shape from an operand.
  ir::Program program;
  ir::SizeSolver solver;
};

// There is a shape for each input. Throws if they do not fit the program.
Specialized specialize(const ir::Program& program, std::span<const Shape> shapes);

// Fits it to the shapes that it claims or suggests, before any run. Throws if they say too little.
Specialized specialize_ahead(const ir::Program& program);

// The least shapes that fit the inputs' claims and have no 1 for a name.
std::vector<Shape> example_shapes(const ir::Program& program);

}  // namespace ortweld::passes

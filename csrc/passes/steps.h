// The matrix schedule cuts a program into steps. Each product, softmax, concat and view is one, and
// so is all the elementwise work that leads up to one of their operands or to an output. Steps take
// any shapes, so such a program needs no key, and a decoder's lengths cost it no compilation.
#pragma once

#include "passes/partition.h"

namespace ortweld::passes {

struct Step {
  // Its operands number steps, and its type is the one that the value has in memory.
  ir::Instruction instruction;
  std::optional<Program> kernel = {};  // for elementwise work
  DType arithmetic = DType::f32;       // of a product
  bool transposes_right = false;       // of a dot
};

struct Steps {
  std::vector<Step> steps;   // the first are the program's inputs
  std::vector<int> outputs;  // distinct, and no inputs
};

struct MatrixProgram {
  std::vector<Steps> sides;  // one, or then and else if the outputs are `if`s
  int condition = -1;        // the input that chooses
};

// A device that computes terms widens a product's factors as it reads them. Any other multiplies
// factors of one type, and has no softmax, concat or conv.
MatrixProgram cut_into_steps(const ir::Program& program, const Storage& storage,
                             bool computes_terms);

}  // namespace ortweld::passes

// A stage's body as the interpreter's bytecode.
#pragma once

#include "cpu/interpreter/bytecode.h"

namespace ortweld::cpu {

// What becomes of one of the bytecode's outputs.
struct OutputCode {
  size_t store;
  Range columns;  // of the store's rows
  AccumulateLoop loop = nullptr;
  // Gather, scale, add is the common case, and the loop can do all three. It then reads the rows of
  // this source in place, and the output is their scales.
  std::optional<int> source = {};
  int64_t head_width = 1;
};

struct StageCode {
  Bytecode code;
  std::vector<OutputCode> outputs;
};

StageCode lower_stage(const RowProgram& body, Bf16Choice choice);

}  // namespace ortweld::cpu

// A stage's body as the interpreter's bytecode.
#pragma once

#include "cpu/interpreter/bytecode.h"

namespace ortweld::cpu {

// How a scatter gets its updates. Gather, scale, add is the common case, and its loop does all
// three.
struct ScatterCode {
  AccumulateLoop loop;
  int width;
  std::optional<int> source = {};  // whose rows it reads in place, if they are not computed
  int heads = 0;                   // the scales of such a row
};

struct StageCode {
  // Result k is what store k writes or scatters. For rows that are read in place, it is the scales.
  Bytecode code;
  std::map<size_t, ScatterCode> scatters;  // by store
};

StageCode lower_stage(const RowProgram& body, Bf16Choice choice);

}  // namespace ortweld::cpu

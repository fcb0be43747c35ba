// Runs of float32 arithmetic that stay in vector registers. A loop for each instruction stores
// every value and loads it again, which costs more than cheap arithmetic does.
#pragma once

#include <map>

#include "cpu/simd.h"

namespace ortweld::cpu {

// What a formula's search needs to know of an instruction.
struct Term {
  const Instruction& instruction;
  bool is_result;  // it is read from outside the program
  bool is_barred;  // it is uniform, or a select that should skip a side
  bool is_scalar;  // its elements are all the same, and it is barred
};

// By the instruction that each ends in. Its `inputs` take the place of that one's operands.
std::map<int, Formula> find_formulas(std::span<const Term> terms);

// `registers` has the elements of each value, by instruction.
void evaluate(const Formula& formula, const char* const* registers, char* out, int n);

}  // namespace ortweld::cpu

// One pass of a program, prepared for the vector machine: a loop and a buffer per instruction.
#pragma once

#include "core/schedule.h"
#include "cpu/formula.h"

namespace ortweld::cpu {

// `from` is the first operand's type. There is no loop if the result is that operand, unchanged.
BlockLoop arithmetic_loop(const Instruction& instruction, DType from);

struct Routine {
  struct Value {
    BlockLoop loop = nullptr;          // none if the value is its operand under another name
    const Formula* formula = nullptr;  // in place of a loop
    int size = 0;                      // bytes per element, wide
    int buffer = 0;                    // offset in the workspace
    int staging = 0;                   // where a narrow input lies before it is widened
    int output = -1;                   // the output it can be computed straight into
  };

  // `uniform` values are the same for every element. They are computed once, not per block.
  Routine(const Program& program, const Pass& pass, const std::map<int, Formula>& formulas,
          const std::vector<bool>& uniform);

  const Program& program;
  const Pass& pass;
  std::vector<Value> values;
  const std::vector<bool>& uniform;
  std::vector<int> uniform_steps;
  std::map<std::pair<int, int>, int> packed;  // (select, capture) -> buffer, under `compact`
  int workspace_bytes = 0;
  bool is_heavy = false;  // memory would lie idle while it computes
  bool streams = false;   // it is one formula, so with dense inputs it needs no blocks

 private:
  void choose_loop(int id);
  void assign_buffers(const std::vector<int>& steps, std::span<const int> results);
  std::vector<int> reads(int id) const;
  int acquire(int size);

  std::map<int, std::vector<int>> free_buffers_;  // by element size
};

// A program's routines, one to each pass, for inputs of which these have one element.
class Routines {
 public:
  Routines(const Program& program, std::span<const Pass> passes,
           const std::vector<bool>& is_scalar_input);
  Routines(const Routines&) = delete;

  const Routine& operator[](size_t pass) const { return routines_[pass]; }

 private:
  std::vector<bool> uniform_;
  std::map<int, Formula> formulas_;
  Program program_;  // in which each formula is one instruction
  std::vector<Pass> passes_;
  std::vector<Routine> routines_;
};

}  // namespace ortweld::cpu

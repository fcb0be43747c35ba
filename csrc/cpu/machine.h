// The vector machine: one thread's state while it runs a routine over blocks of elements.
#pragma once

#include <algorithm>
#include <bitset>

#include "cpu/routine.h"

namespace ortweld::cpu {

// Memory for the one machine that a thread runs at a time.
char* thread_workspace(size_t bytes);

// What all threads share during one pass.
struct Sweep {
  const Routine& routine;
  const Launch& launch;
  const Layout& layout;
  std::bitset<2 * kMaxInstructions> dense;  // by input: whether it is not broadcast
  std::span<const uint64_t> reduced;        // by instruction: the results of earlier passes

  bool streams() const {
    return routine.streams && std::ranges::all_of(routine.pass.steps, [&](int id) {
             const Instruction& step = routine.program[id];
             return step.kind != Kind::input || routine.uniform[id] || dense[step.number];
           });
  }
};

class Machine {
 public:
  // No block will be longer than `longest`.
  Machine(const Sweep& sweep, int longest);

  // Computes the pass's results for n elements, and writes them if they are outputs.
  void run_block(int64_t start, int n);

  const void* value(int id) const { return registers_[id]; }

 private:
  void run(const std::vector<int>& steps, int n);
  void evaluate(int id, int n);
  void load(int id, int n);
  const char* stored_block(int id, int n);
  void select(int id, int n);
  void run_side(int id, Which side, int n, char* out);
  void select_by_runs(int id, int n, char* out);
  void select_compacted(int id, int n, char* out);
  char* destination(int id) const;

  const Sweep& sweep_;
  const Routine& routine_;
  const Program& program_;
  char* workspace_;
  int64_t start_ = 0;
  // When a block takes one side of a select, that side's result is computed in the select's place.
  struct Redirection {
    int id;
    char* place;
  } redirection_{-1, nullptr};
  // The last block of one broadcast input, which the next block often repeats. Only a task's last
  // block is shorter.
  struct Repeated {
    std::optional<int> id;
    int64_t pattern;
    alignas(64) char elements[kBlock * sizeof(double)];
  } repeated_;
  // Where each value's elements are: in its buffer, or in place in an input or output.
  const char* registers_[2 * kMaxInstructions];
};

}  // namespace ortweld::cpu

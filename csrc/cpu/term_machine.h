// Computes tiles of a term on one thread. Each term asks its operands for the blocks that it needs.
#pragma once

#include "cpu/term_planner.h"

namespace ortweld::cpu {

class TermMachine {
 public:
  // What a thread has packed outlives a task, for the next one with the same `run`.
  TermMachine(const TermPlanner& planner, uint64_t run);

  // It is valid until the term is asked for another.
  Block block(const TermPlan& plan, int64_t batch, Range rows, Range columns);

  // Computes a block of a program into memory whose rows are dense.
  void write(const TermPlan& plan, int64_t batch, Range rows, Range columns, char* out,
             int64_t out_stride);

  // Whether this is the thread's first task of the run.
  bool is_first() const { return is_first_; }

  struct Memo {
    int64_t batch = -1;
    Range rows = {}, columns = {};
    Block block = {};
  };

 private:
  using Blocks = SmallVector<Block, 4>;

  bool is_remembered(int memo, const TermPlan& plan, int64_t batch, Range rows, Range columns);
  Blocks operands(const TermPlan& plan, int64_t batch, Range rows, Range columns);
  Block program(const TermPlan& plan, int64_t batch, Range rows, Range columns);
  Block softmax(const TermPlan& plan, int64_t batch, Range rows, Range columns);
  Block concat(const TermPlan& plan, int64_t batch, Range rows, Range columns);
  Block multiplied(const TermPlan& plan, int64_t batch, Range rows, Range columns);
  Block few_rows(const TermPlan& plan, int64_t batch, Range rows, Range columns);
  Block small_product(const TermPlan& plan, int64_t batch, Range rows, Range columns);
  Block by_winograd(const TermPlan& plan, int64_t batch, Range rows, Range columns);
  Block product(const TermPlan& plan, int64_t batch, Range rows, Range columns);

  char* memory_;
  Memo* memos_;
  bool is_first_;
  bool is_cold_;  // until the thread's first product of the run
};

}  // namespace ortweld::cpu

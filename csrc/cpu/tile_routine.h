// A stage, prepared for the CPU: a loop and a buffer per instruction. Each buffer holds the rows of
// a tile of positions, one after another, so elementwise loops run over it as over a dense block.
#pragma once

#include "cpu/formula.h"
#include "cpu/matmul.h"

namespace ortweld::cpu {

struct TileRoutine {
  static constexpr int kProductBlock = 32;

  struct Value {
    int width = 0;  // elements in a row
    int bytes = 0;  // of a row, wide
    int stored_bytes = 0;
    int owner = 0;  // itself, or the value that it is another name for
    int64_t buffer = 0;
    bool uniform = false;  // the same at every position, and so computed once
    BlockLoop loop = nullptr;
    std::optional<Formula> formula;  // in place of a loop
    AxisFoldLoop fold = nullptr;
    bool is_dot = false;   // a fold of a product, whose operands are the factors
    bool is_left = false;  // a load that only dots read, from its table
    AroundAxis around = {};
    MoveLoop move = nullptr;
    std::vector<Runs> runs;                  // for each operand of a view or a concat
    const Multiplier* multiplier = nullptr;  // for a product on bf16 instructions
    int64_t packed_matrix = 0;
  };

  // Gather, scale, add is the common case. Where a scatter by plan is only that, one loop does it.
  struct Shortcut {
    AccumulateGatheredLoop loop;
    int load;
    std::optional<int> scale;
  };

  TileRoutine(const Stage& stage, Bf16Choice choice);

  RowProgram body;  // in which each formula is one instruction
  std::vector<Value> values;
  std::vector<std::optional<Shortcut>> shortcuts;  // by store
  std::vector<int> looked_up;                      // the loads that are not uniform
  std::vector<int> uniform_steps, steps;
  std::vector<int> repeated;  // the uniform values that other steps or the stores read
  int tile = 0;               // positions
  int64_t staging = 0;        // where narrow rows lie before they are widened or written
  struct {
    int64_t narrow, left, sums;
  } product_space = {};  // for kProductBlock rows of any product with a multiplier
  int64_t workspace_bytes = 0;
  int64_t cost = 0;  // of a position, in additions

 private:
  void choose_loop(int id);
  std::optional<Shortcut> find_shortcut(const Store& store) const;
  std::vector<int> results() const;
  void choose_dots();
  void leave_factors();
  void choose_formulas();
  void choose_steps();
  void choose_multipliers(Bf16Choice choice);
  void assign_buffers();
  int64_t reserve(int64_t row_bytes, int rows);
};

}  // namespace ortweld::cpu

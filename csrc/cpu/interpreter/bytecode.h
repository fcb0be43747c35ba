// What the CPU's interpreter runs, for flat programs and row stages alike.
//
// A value has a row of `width` elements at each position, and a flat program's rows have one
// element. A step computes one value for a tile of positions. The tile's rows lie one after
// another, so vectors run across the ends of rows and are full however narrow those are.
//
// The product of two 2x2 matrices arrives as a product of two broadcasts and a sum over an axis:
//
//     %2 = move %0 {0,0,1,1,2,2,3,3}       %3 = move %1 {0,1,2,3,0,1,2,3}
//     %4 = mul %2 %3                       %5 = reduce sum %4 [2,2,2]
//
// The passes make one step of it, which reads %0 and %1 where they lie and permutes them on the
// way:
//
//     %2 = formula %0{0,0,2,2} * %1{0,1,0,1} + %0{1,1,3,3} * %1{2,3,2,3}
#pragma once

#include <variant>

#include "core/schedule.h"
#include "cpu/matmul.h"

namespace ortweld::cpu {

struct Constant {
  uint64_t bits;
};

// Rows of one of the schedule's sources, in the type that they are stored in.
struct Load {
  struct Columns {
    int first, count;
  };

  int source;
  int row_width;                      // in the source
  std::vector<Columns> columns = {};  // that it keeps, if not all
  bool stays_in_table = false;        // only dots read it, and they need no copy of gathered rows
};

// The rows of a source that its operand's elements name.
struct Lookup {
  int source;
};

// Hands its operand to the schedule, which writes or scatters it while it is still in L1.
struct Output {
  int number;
};

struct Apply {
  Opcode opcode;
  BlockLoop loop;
};

// A cast, or the widening of a load or the narrowing of a store.
struct Convert {
  DType to;
  BlockLoop loop;
};

// The operands are a condition and two sides.
struct Select {
  BlockLoop loop;
  std::optional<Strategy> strategy;  // without one, both sides are always computed
  bool must_skip = false;            // a side is too costly to compute for nothing
  std::array<Side, 2> sides = {};
};

// How a move makes a row from an operand's: in runs of one length, each of which is a copy or one
// element repeated.
struct Runs {
  struct First {
    int to, from;
  };
  int length;
  bool repeats;
  std::vector<First> firsts = {};
};

// Any broadcast, slice, transposition or concatenation.
struct Move {
  struct Element {
    int operand, index;

    auto operator<=>(const Element&) const = default;
  };

  std::vector<Element> elements;        // where each of the row's comes from
  std::vector<Runs> runs = {};          // how it is done: by these, for each operand,
  std::optional<Shuffle> shuffle = {};  // or by this
};

// Slices of a row with one step, which start at neighbouring elements, one after another.
struct Deinterleave {
  int first, slices, step;
};

// Along one axis of a row.
struct Reduce {
  Fold fold;
  AroundAxis around;
  ReduceAxisLoop loop;
};

// The sums of the operands' products, along the last axis.
struct Dot {
  AroundAxis around;
};

// All the channels of one of the schedule's images, at the coordinates x and y.
struct Sample {
  int images;
  SampleMode mode;
  int channels;
};

// A bf16 matrix, in the order in which a microkernel reads it.
struct PackMatrix {
  const Microkernel* microkernel;
  int depth, columns;
};

struct MatMul {
  // With a microkernel, the rows are taken this many at a time.
  static constexpr int kBlockRows = 32;

  const Microkernel* microkernel;  // none in float32
  int depth, columns;

  // Its scratch memory is a block's factors, narrowed and then packed, and its sums.
  int64_t factor_bytes() const {
    return kBlockRows * round_up(depth, microkernel->depth_unit) * sizeof(BFloat16);
  }
  int64_t sums_stride() const { return round_up(columns, microkernel->column_unit); }
};

using Operation = std::variant<Constant, Load, Output, Apply, Convert, Select, Move, Deinterleave,
                               Reduce, Dot, PackMatrix, MatMul, Formula, Sample, Lookup>;

struct Value {
  Operation operation;
  DType type;  // wide, unless it has just been loaded or is about to be stored
  int width;
  std::vector<int> operands = {};  // earlier values
  int cost = 1;                    // of an element, in additions
  bool is_uniform = false;         // the same at every position, and so computed once

  // These are set by allocate_buffers.
  int element_bytes = 0;
  int64_t buffer = 0, scratch = 0;  // offsets in the workspace
  bool fills_tile = false;          // it is uniform, and repeated for the steps that read it
  bool is_padded = false;           // a shuffle reads or writes past its last row
  // If its rows are all equal, its readers need only this many elements of them. 0 if they need
  // all.
  int period = 0;

  int64_t row_bytes() const { return int64_t(width) * element_bytes; }
  // How many of n equal rows its readers need.
  int copies(int n) const { return period == 0 ? n : lesser(n, period / width); }

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&operation);
  }
  template <class Kind>
  Kind* as() {
    return std::get_if<Kind>(&operation);
  }
};

// The functions that add a value give its number. Where one would change nothing, they give the
// number of its operand.
struct Graph {
  std::vector<Value> values;
  std::vector<int> results;  // the Outputs, by number

  const Value& operator[](int id) const { return values[id]; }
  Value& operator[](int id) { return values[id]; }
  int size() const { return int(values.size()); }

  int add(Value value);
  int constant(DType type, uint64_t bits);
  int load(Load load, DType stored, bool is_uniform);
  void output(int id);
  int apply(Opcode opcode, std::vector<int> operands);
  // Any elementwise instruction. `from` is the type that the program gives its first operand.
  int elementwise(const Instruction& instruction, DType from, std::vector<int> operands);
  // In `elements`, an operand is a value's number.
  int move(std::vector<Move::Element> elements);
  int view(int id, std::span<const int> indices);
  int widen(int id);
  int narrow(int id, DType stored);

  // The value that `id` is the widened form of, or itself.
  int before_widening(int id) const;
  bool is_elementwise(int id) const;
  // Whether all of its elements are the same, at all positions.
  bool is_scalar(int id) const;
};

struct Bytecode {
  Graph graph;
  int tile;                        // the most positions that a step takes
  std::vector<int> uniform_steps;  // made once
  std::vector<int> steps;          // made for each tile, with those of their sides
  int64_t workspace_bytes = 0;
  int64_t cost = 0;  // of a position, in additions
};

// Without a `tile`, it chooses one that suits the rows.
Bytecode compile(Graph graph, std::optional<int> tile = {});

}  // namespace ortweld::cpu

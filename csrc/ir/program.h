// The tensor IR. It is what a Compute node carries, and what older ops are upgraded to at load.
// docs/internals/programs.md gives its text.
//
// A program is a straight line of instructions. Each gives a whole tensor, whose shape follows from
// its operands' as in ONNX. So there is no space of positions to declare, and nothing here says
// what is stored or how a loop runs. This sums scaled rows of x over a graph's edges:
//
//     %0 = input f32[N,C]
//     %1 = input i64[E]                  source
//     %2 = input i64[E]                  destination
//     %3 = input f32[W,1]                a weight for each edge, or one for all
//     %4 = gather f32[E,C] %0 %1
//     %5 = mul f32[?,C] %4 %3
//     %6 = scatter f32[N,C] %0 %5 %2 add
//     output %6
//
// The first run with tensors of a new kind lowers it:
//
// 1. `specialize` learns from their shapes that W is E here, and not 1. Every size is then known
//    as a number or a product of names: %3 is [E,1], and %5 is [E,C].
// 2. `partition` cuts it into kernels. The scatter's kernel visits E positions, and at each one %4
//    is a load of a row and %5 a product of rows. A kernel needs the size of its rows, so C is
//    tied to its value, say 64:
//
//        kernel over E: index; load f32[64] at it; load f32[1]; mul; store at another index
//
// What is left of the inputs' types, (f32[N,64], i64[E], i64[E], f32[E,1]), is the key. Every later
// run that fits it only reads N and E, and launches.
#pragma once

#include <algorithm>
#include <set>
#include <string>

#include "core/program.h"
#include "core/segments.h"
#include "ir/size.h"

namespace ortweld::ir {

inline constexpr int kVersion = 2;
inline constexpr int kMaxLength = 4096;  // in instructions
inline constexpr int kMaxRank = 32;

// On an instruction it is a claim, which a run must meet.
struct Type {
  DType element = DType::f32;
  Sizes sizes = {};
  bool is_open = true;  // further dimensions may follow

  int rank() const { return int(sizes.size()); }
  auto operator<=>(const Type&) const = default;
};

enum class Kind {
  input,
  sizes,  // an input that has a shape and no elements
  constant,
  apply,  // an elementwise opcode
  cast,
  select,
  condition,
  reshape,    // to its own type's shape, or to that of a second operand
  broadcast,  // to its own type's shape, or with that of a second operand
  transpose,
  slice,
  concat,
  gather,
  scatter,
  reduce,
  dot,
  unsqueeze,
  crop,  // of the last axis, with bounds that are clamped
  softmax,
  conv,
  sample,
  topk,
  argtopk,
  nonzero,
  compact,  // these five are moves: see runtime/move_runner.h
  masked_scatter,
  window,
  take,
  update_slice,

  // A loop, as passes/scan.h explains:
  scan,   // the number of the iteration
  state,  // what an iteration is handed
  item,   // one entry of an input's axis for each iteration
  last,   // gives a state its next value, and is its last
  stack,  // a value of each iteration, along a new axis
};

// An `apply` goes by the name of its opcode.
inline constexpr std::string_view kKindNames[] = {
    "input",        "sizes",     "const",     "",        "cast",           "select", "if",
    "reshape",      "broadcast", "transpose", "slice",   "concat",         "gather", "scatter",
    "reduce",       "dot",       "unsqueeze", "crop",    "softmax",        "conv",   "sample",
    "topk",         "argtopk",   "nonzero",   "compact", "masked_scatter", "window", "take",
    "update_slice", "scan",      "state",     "item",    "last",           "stack"};

struct SliceRange {
  int64_t start = 0, count = 0, step = 1;

  auto operator<=>(const SliceRange&) const = default;
};

// The operands are the start, the updates, the index, any reset's value and any plan's two tensors.
struct ScatterMode {
  Reduction reduction = Reduction::add;
  bool broadcasts_index = false;  // an index of one element serves all the updates
  bool divides = false;           // each row by its number of updates, if it has any
  bool counts_index = false;      // an index that is broadcast then counts once
  std::optional<Reduction> reset = {};
  bool has_plan = false;

  auto operator<=>(const ScatterMode&) const = default;
};

struct Instruction {
  Kind kind = Kind::input;
  Type type = {};
  std::vector<int> operands = {};  // earlier instructions

  std::vector<int> axes = {};  // transpose; one for slice; at most one for the others
  // ONNX's attributes: of reshape, unsqueeze, crop, conv, sample, topk and argtopk. An item's walk.
  std::vector<int64_t> numbers = {};
  uint64_t bits = 0;            // constant, in its wide type
  Opcode opcode = {};           // apply
  bool saturate = false;        // cast
  bool computes_index = false;  // a gather in a scan's kernel. It is no part of the text
  Strategy strategy = Strategy::automatic;  // select
  SliceRange range = {};                    // slice
  ScatterMode scatter = {};                 // scatter
  Fold fold = {};                           // reduce
  std::set<std::string> flags = {};         // moves

  int index_axis() const { return axes.empty() ? 0 : axes[0]; }  // of a gather or a scatter
  bool is_input() const { return kind == Kind::input || kind == Kind::sizes; }
  bool is_elementwise() const {
    return kind == Kind::apply || kind == Kind::cast || kind == Kind::select;
  }
  bool is_view() const {
    using enum Kind;
    return kind == reshape || kind == broadcast || kind == transpose || kind == slice ||
           kind == unsqueeze || kind == crop;
  }
  bool is_move() const { return kind >= Kind::compact && kind <= Kind::update_slice; }
  bool is_condition() const { return kind == Kind::state && !flags.empty(); }
  bool leaves_scan() const { return kind == Kind::last || kind == Kind::stack; }
  bool is_product() const { return kind == Kind::dot || kind == Kind::conv; }
  // The third operand chooses a matrix for each row.
  bool is_grouped_dot() const { return kind == Kind::dot && operands.size() == 3; }
  bool is_selection() const {
    return kind == Kind::topk || kind == Kind::argtopk || kind == Kind::nonzero;
  }
  std::string_view name() const {
    return kind == Kind::apply ? info_of(opcode).name : kKindNames[int(kind)];
  }
  auto operator<=>(const Instruction&) const = default;
};

struct Program {
  std::vector<Instruction> instructions;
  std::vector<int> outputs;
  std::vector<std::string> size_names;

  const Instruction& operator[](int id) const { return instructions[id]; }
  int size() const { return int(instructions.size()); }

  bool has(Kind kind) const {
    return std::ranges::count(instructions, kind, &Instruction::kind) > 0;
  }

  // In the order in which a run is given them.
  std::vector<int> inputs() const {
    std::vector<int> ids;
    for (int id = 0; id < size(); ++id) {
      if (instructions[id].is_input()) ids.push_back(id);
    }
    return ids;
  }
};

}  // namespace ortweld::ir

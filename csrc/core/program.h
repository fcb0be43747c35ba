// A flat kernel: typed, straight-line code for one element. passes/flat_kernel.h makes it.
#pragma once

#include <compare>
#include <span>
#include <string>
#include <vector>

#include "core/fold.h"
#include "core/opcodes.h"

namespace ortweld {

inline constexpr int kMaxInstructions = 512;
inline constexpr int kMaxInputs = 32;
inline constexpr int kMaxOutputs = 16;
inline constexpr int kMaxReductions = 4;

enum class Kind {
  input,
  constant,
  apply,      // an elementwise opcode
  cast,       // ONNX's Cast
  select,     // ONNX's Where
  condition,  // ONNX's If: the result has the shape of the side taken
  reduce,     // a whole tensor to rank 0
  scalar,     // a one-element value at another rank

  // Only in row programs:
  index,
  load,
  view,  // the operand's elements, read with an offset and strides
  fold,  // one axis of a row
  concat,
  matmul,   // along the last axis of a row
  segment,  // a scatter, gathered by the same index
  sample,   // of an image, at the coordinates x and y
};

// How a select treats its two sides.
enum class Strategy { branch, predicate, vote, compact, automatic };
inline constexpr std::string_view kStrategyNames[] = {"branch", "predicate", "vote", "compact",
                                                      "auto"};
inline constexpr std::string_view kFoldNames[] = {"sum", "mean", "max", "min"};

// What `auto` means on a device: the first whose cost the two sides of a select reach together.
struct StrategyChoice {
  int least_cost;
  Strategy strategy;
};

struct Instruction {
  Kind kind = Kind::input;
  DType type = DType::f32;
  std::vector<int> operands = {};  // earlier instructions
  Opcode opcode = {};
  Strategy strategy = Strategy::vote;
  Fold fold = {};
  bool saturate = false;
  int number = 0;     // an input's position, or a scalar's rank
  uint64_t bits = 0;  // a constant, in its wide type

  int cost() const { return kind == Kind::apply ? info_of(opcode).cost : !operands.empty(); }
  bool has_sides() const { return kind == Kind::select || kind == Kind::condition; }
  auto operator<=>(const Instruction&) const = default;
};

struct Program {
  std::vector<Instruction> instructions;
  std::vector<DType> input_types;
  std::vector<int> outputs;

  const Instruction& operator[](int id) const { return instructions[id]; }
  int size() const { return int(instructions.size()); }

  // The program that computes only `results`. It takes the same inputs.
  Program slice(std::span<const int> results) const;

  // What computing `results` costs, in additions.
  int cost(std::span<const int> results) const;

  // The program that takes these values as further inputs.
  Program given(std::span<const int> values) const;

  // The program with no `auto` left in it.
  Program resolve(std::span<const StrategyChoice> choices) const;

  // The program in which a condition is known to go one way.
  Program decide(int condition, bool taken) const;

  // The program for tensors of these types. ORT passes float32 for float16 when it has upcast a
  // node's neighbours.
  Program adapt(std::span<const DType> input_storage, std::span<const DType> output_storage) const;

  auto operator<=>(const Program&) const = default;
};

}  // namespace ortweld

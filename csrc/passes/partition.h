// Cuts a specialized program into kernels.
//
// Each output is a kernel's result, and outputs with equally many positions share one. A kernel
// takes in all that its results need, as far as that can be done row by row. The rest is stored by
// an earlier kernel: a table or an index that is computed, or a value whose leading axes change.
// Dense work without good rows gets a flat kernel, as passes/unrolling.h explains.
#pragma once

#include <variant>

#include "core/row_program.h"
#include "core/selection.h"
#include "passes/specialize.h"

namespace ortweld::passes {

// Elements that lie in succession in one of a pipeline's tensors.
struct Buffer {
  // In place of a tensor: one element that is 0, and a shape without any elements.
  static constexpr int kZeros = -1, kShapeOnly = -2;

  int tensor;
  DType type;
  ir::Size offset;
  ir::Sizes shape;

  auto operator<=>(const Buffer&) const = default;
};

// Its inputs are an index, the shape that this is broadcast to, and the length of its axis.
struct RowNumbering {};

// Its inputs are the rows, the matrices, the groups, and perhaps an index that gathers the rows.
struct GroupedDot {
  bool is_transposed;
  DType result_type;
};

// Its inputs are those of a SelectionJob, and then the scores' shape.
struct SelectionCode {
  Selection selection;
  std::vector<int> left_order = {}, right_order = {};  // of a factor that is read transposed
};

struct Kernel {
  std::variant<RowProgram, Program, RowNumbering, GroupedDot, SelectionCode> code;
  ir::Size positions;  // of a row kernel or a grouped dot
  std::vector<Buffer> inputs;
  std::vector<int> results;  // a tensor for each store
};

struct Pipeline {
  // The program's inputs, then its outputs, then what lies between kernels.
  std::vector<ir::Type> tensors;
  std::vector<Kernel> kernels;
  ir::SizeSolver solver;  // which now has the rows' sizes fixed
};

// The types in which a node's tensors are stored. ORT passes float32 for float16 when it has upcast
// the node's neighbours, and unsigned integers may imitate narrow floats.
struct Storage {
  std::vector<DType> inputs, outputs;
};

// Throws unless the tensors can hold the program's inputs and outputs.
void require_storage(const ir::Program& program, const Storage& storage);

// The program's own types.
Storage plain_storage(const ir::Program& program);

// Without fusion each instruction is a kernel. That is for rows that turn out wider than a device
// can compile: flat kernels, plain gathers and plain scatters take any width.
enum class Fusion { rows, none };

Pipeline partition(Specialized specialized, const Storage& storage, Fusion fusion = Fusion::rows,
                   ShortDistances distances = ShortDistances::unrolled);

// The last kernel stores all the outputs, whose leading axes must make so many positions.
Pipeline partition_over(const ir::Size& positions, Specialized specialized, const Storage& storage);

// For people to read. `size_names` are those of the specialized program.
std::string print(const Pipeline& pipeline, std::span<const std::string> size_names);

}  // namespace ortweld::passes

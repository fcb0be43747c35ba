// A row kernel: code for one of many positions, whose values are rows of a fixed shape. Addressing
// is in the loads and stores. passes/row_kernel.h makes it.
#pragma once

#include <array>
#include <optional>

#include "core/program.h"
#include "core/sampling.h"
#include "core/scatter_job.h"
#include "core/tensor.h"

namespace ortweld {

inline constexpr int kMaxRowInstructions = 4096;
inline constexpr int kMaxRowSize = 1 << 14;
inline constexpr int kMaxScanRowSize = 1 << 17;
inline constexpr int kMaxMatrixSize = 1 << 15;
inline constexpr int kMaxRowRank = 8;
inline constexpr int kMaxLoads = 64;  // indices count too
inline constexpr int kMaxSegments = 8;
inline constexpr int kMaxImages = 8;

// Which row of a tensor a position reads or writes.
enum class Access {
  position,
  repeated,  // each row serves equally many positions in succession
  cyclic,    // after the last row comes the first again
  shared,
  indexed,
  matrix,    // shared, and read only by matmul
  computed,  // one for each element of the load's operand, which the kernel checks

  // Only in stages that follow a plan:
  owner,  // the row that the plan lists the position under
  slot,   // the position's place in the plan
};

struct Addressing {
  Access access = Access::position;
  int index = -1;  // for Access::indexed

  bool repeats_rows() const { return access == Access::repeated || access == Access::cyclic; }
  bool operator==(const Addressing&) const = default;
};

// A reduction by row. The numbers are those of the kernel's inputs.
struct Scatter {
  DType type = DType::f32;
  Reduction reduction = Reduction::add;  // add, mul, max or min
  int start = 0;
  int shape = 0;  // one that has the shape that the start is broadcast to
  std::optional<std::array<int, 2>> plan = {};
  std::optional<int> reset_value = {};
  Reduction reset = Reduction::none;
  bool divides = false;  // each row by its number of positions

  // Whether a row's result needs all of its updates in one hand.
  bool needs_owner() const { return is_narrow(type) || divides || reset_value; }
};

// Images that a kernel reads where they lie. The first two are numbers of its inputs.
struct ImageSource {
  int input;
  int shape;               // one that has their shape, [N,C,H,W]
  std::vector<int> order;  // of the input's axes, if they are a reshape of its transpose
  int64_t points;          // that a position samples

  bool operator==(const ImageSource&) const = default;
};

// `number` is the input of an index or a load, or which of the images a sample is of.
struct RowInstruction : Instruction {
  Shape shape = {};
  Addressing at = {};    // load, segment
  int64_t offset = 0;    // view
  Strides strides = {};  // view
  int axis = 0;          // fold, concat
  Scatter scatter = {};  // segment
  SampleMode sampling = {};

  int size() const { return int(shape.count()); }
  bool is_matrix() const { return at.access == Access::matrix; }
  bool is_shared() const { return at.access == Access::shared || is_matrix(); }
};

struct Store {
  int value = 0;
  DType type = DType::f32;
  Addressing at = {};
  Scatter scatter = {};  // if it scatters

  bool scatters() const { return at.access == Access::indexed || at.access == Access::owner; }
};

struct RowProgram;

// A row seen as [outer, length, inner] around one of its axes.
struct AroundAxis {
  int outer, length, inner;
};

inline AroundAxis around_axis(const Shape& shape, int axis) {
  return {int(shape.count() / shape.count(axis)), int(shape[axis]), int(shape.count(axis + 1))};
}

// What an instruction costs at one position, in additions.
int64_t cost_of(const RowProgram& program, int id);

// Where each element of a view lies in its operand.
std::vector<int> viewed_elements(const RowInstruction& view);

// Whether a view of `size` elements only repeats each of them, in place.
bool repeats_each_element(const RowInstruction& view, int size);

struct RowProgram {
  std::vector<RowInstruction> instructions;
  std::vector<Store> stores;
  std::vector<ImageSource> images = {};

  const RowInstruction& operator[](int id) const { return instructions[id]; }
  int size() const { return int(instructions.size()); }

  // Of the rows in a load's source.
  int source_width(const RowInstruction& load) const {
    return load.size() / (load.operands.empty() ? 1 : instructions[load.operands[0]].size());
  }
};

}  // namespace ortweld

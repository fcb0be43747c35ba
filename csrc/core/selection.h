// A selection kernel: it computes a score for each pair of a row and a column, a tile at a time,
// and keeps each row's best few, or the pairs whose score is true. passes/selection.h makes it.
#pragma once

#include "core/device.h"
#include "core/matrices.h"

namespace ortweld {

inline constexpr int kMaxSelected = 64;
inline constexpr int kMaxSelectionDepth = 256;

struct Selection {
  struct Operand {
    bool has_rows, has_columns;  // or else it is broadcast along them
  };

  Program scores;                 // it has one output, which is f32 or bool
  std::vector<Operand> operands;  // one for each of its inputs
  std::optional<int> product;     // the input that is a product of matrices, which is never stored
  int depth = 0;                  // of that product
  bool subtracts = false;         // it sums the squares of differences in place of products
  // Which way each factor's elements most likely lie side by side. It bears only on speed.
  bool left_is_dense_in_depth = true, right_is_dense_in_depth = false;
  int count = 0;  // how many to keep of each row, or 0 to keep what is true
  bool wants_largest = false;
};

// No size is 0.
struct SelectionJob {
  const Shape& space;  // the axes of a batch, the rows and the columns
  // The scores' inputs. A product's left factor stands in its place, and its right one comes last.
  std::span<const Matrices> operands;
  // A selection with a count fills those that are not null.
  float* values = nullptr;
  int64_t* indices = nullptr;
  // One without asks for room for so many pairs, and writes their coordinates axis by axis.
  std::function<int64_t*(int64_t)> allocate = {};

  int64_t rows() const { return space.end()[-2]; }
  int64_t columns() const { return space.back(); }
  int64_t batches() const { return space.count() / rows() / columns(); }

  // Where tiles of so many rows make too little parallel work, a row is cut into several segments.
  int64_t segment_length(int64_t tile_rows, int64_t wanted_tasks, int64_t unit) const {
    const int64_t segments = ceil_div(wanted_tasks, batches() * ceil_div(rows(), tile_rows));
    return ceil_div(ceil_div(columns(), segments), unit) * unit;
  }
};

class SelectionExecutable {
 public:
  virtual ~SelectionExecutable() = default;
  virtual void run(Context& context, const SelectionJob& job) const = 0;
};

}  // namespace ortweld

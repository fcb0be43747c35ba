// A tree of products and the work around them, which a device computes one tile at a time.
#pragma once

#include "core/view.h"

namespace ortweld {

class Executable;

// The rewriter stores large bf16 weights as [columns / 16, rows / 2, 16, 2]: in strips of 16
// columns, with two rows to each cache line. The bf16 instructions take them so, and they widen as
// fast as plain rows do. Both sizes are multiples of kStripUnit.
inline constexpr int64_t kStripColumns = 16, kStripUnit = 32;

// One spatial dimension of a convolution.
struct WindowAxis {
  int64_t input, kernel, stride, dilation, padding, output;
};

// A batch of matrices. Its operands have the same batches.
struct MatrixTerm {
  enum class Kind {
    memory,
    strips,   // a right factor in memory, laid out as kStripColumns says
    windows,  // of an image in memory: a row for each channel and tap, a column for each position
    program,
    product,
    softmax,  // along each row
    concat,   // side by side
  };

  Kind kind;
  DType type;  // never the integer that imitates one
  int64_t rows, columns;
  std::vector<MatrixTerm> operands = {};
  Placement place = {};
  std::vector<WindowAxis> window = {};
  const Executable* program = nullptr;
  DType arithmetic = DType::f32;  // what a product's model asks for. Operands may be narrower
  // In a product of small matrices, so many rows in succession share one of the right factor's.
  int64_t rows_per_matrix = 0;

  bool is_scalar() const {
    return kind == Kind::memory && place.batch.empty() && place.row_stride == 0 &&
           place.column_stride == 0;
  }
};

}  // namespace ortweld

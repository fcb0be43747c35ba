// A tree of products and the work around them, which a device computes one tile at a time.
#pragma once

#include "core/view.h"

namespace ortweld {

class Executable;

// One spatial dimension of a convolution.
struct WindowAxis {
  int64_t input, kernel, stride, dilation, padding, output;
};

// A batch of matrices. Its operands have the same batches.
struct MatrixTerm {
  enum class Kind {
    memory,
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

// Winograd's F(2x2, 3x3): a convolution by 3x3 filters makes each square of 2x2 results with 16
// multiplications a channel instead of 36. Filters and image are each spread over 16 planes, the
// planes are multiplied as matrices, and the results are collected from the 16 sums.
//
// Each pixel of a window meets each tap, and the wrong pairs cancel. So a result is made a NaN if
// too little is left of its sums, as it is by itself near an infinity. Only finite ones are right.
#pragma once

#include "cpu/matmul.h"

namespace ortweld::cpu {

// Computes blocks of a product of filters and windows, of up to so many rows and columns.
class Winograd {
 public:
  Winograd(const MatrixTerm& product, int64_t rows, int64_t columns);

  // Whether it is such a convolution in bf16, and large enough to gain.
  static bool suits(const MatrixTerm& product);
  // Blocks of this many columns share no squares.
  static int64_t best_columns(const MatrixTerm& product);

  // The number of floats that `convolve` needs.
  int64_t memory() const { return memory_; }

  struct Results {
    float* data;
    int64_t row_stride;
    Range doubtful;  // the other rows are all finite
  };
  Results convolve(const Block& filters, const char* image, Range positions, float* memory) const;

 private:
  // Where some planes lie in the memory.
  struct Place {
    int64_t first, row_stride, stride;

    Planes in(float* memory) const { return {memory + first, row_stride, stride}; }
  };
  // The squares that are computed together.
  struct Patch {
    Range lines, span;

    Squares squares() const { return {lines.size(), span.size()}; }
  };

  Place reserve(int64_t planes, int64_t rows, int64_t row_stride);
  void spread_image(const char* image, Patch patch, float* memory) const;
  void multiply(const Block& filters, Range strip, Patch patch, float* memory) const;
  bool collect(int64_t rows, Patch patch, float* memory, float* out) const;

  WindowAxis down_, across_;
  int64_t channels_;
  Squares most_;  // of a patch
  int64_t memory_ = 0;
  Place padded_, left_, right_, sums_, collected_, results_;
};

// The hull of those rows that have a result in these columns that is not finite.
Range rows_not_finite(const float* results, int64_t stride, Range rows, Range columns);
void replace_not_finite(float* results, int64_t stride, const Block& replacements);

}  // namespace ortweld::cpu

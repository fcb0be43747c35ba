// Dense work that has no good rows goes to a flat kernel, with its short reductions unrolled.
//
// In sum((a[N,1,3] - b[1,M,3])^2) a row kernel would load two rows of 3 for each pair. A flat
// kernel runs along M: it adds up three squares, from columns of a and b that earlier kernels have
// stored.
#pragma once

#include "passes/memory.h"

namespace ortweld::passes {

inline constexpr int kMaxUnrolled = 8;

bool prefers_flat_kernel(const ir::Program& program, int id);

// The kernel that stores this value in a tensor of that type.
Kernel unrolled_kernel(const ir::Program& program, Memory& memory, int id, int tensor, DType type);

// Likewise for the scores of a selection, which may also take in one product.
struct UnrolledScores {
  // A dot, or the squared distances between the rows of left[...,R,1,D] and right[...,1,M,D].
  struct Dot {
    int left, right;
    bool subtracts;
    int input = 0;  // which has no buffer
  };

  Program code;
  std::vector<Buffer> inputs;
  std::optional<Dot> dot;
};

UnrolledScores unrolled_scores(const ir::Program& program, Memory& memory, int id,
                               ShortDistances distances);

}  // namespace ortweld::passes

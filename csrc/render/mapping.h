// The choices for a stage, which are made before any of its code is written.
#pragma once

#include <map>

#include "render/lanes.h"
#include "render/stage.h"

namespace ortweld::cuda {

// NVRTC takes a second or two for this many statements. In a shorter kernel, loops would cost
// speed: a third, in a network of width 128 on an H200.
inline constexpr int kShortKernel = 2500;

// The matrix of a product on tensor cores.
struct MatrixPlace {
  std::string type;  // a Matrix of cuda/products.cuh
  int source;
  bool is_shared;  // if not, it overflows shared memory
};

// Where an element of a view or a concat comes from.
struct Origin {
  int operand, element;
};

struct Mapping {
  Mapping(const Stage& stage, const StageVariant& variant);

  bool has_products() const { return !matrices.empty(); }

  int longest_pack;
  int lanes;  // that share a position
  // A short kernel is unrolled, and keeps every value in a register. In a long one, each loop
  // computes what it needs anew, from loads, folds and products.
  bool has_loops;
  int shared_bytes = 0, overflow_bytes = 0;

  // These go by instruction. Small products have no matrix, and are computed an element at a time.
  std::map<int, MatrixPlace> matrices;
  // A fold or a small product that has none is computed by each lane that wants it.
  std::map<int, FoldLayout> folds;
  std::vector<std::vector<Origin>> origins;
  // With loops: a hash for each element, which is equal for those that the same code computes.
  std::vector<std::vector<uint32_t>> pieces;
};

}  // namespace ortweld::cuda

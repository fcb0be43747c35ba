// The inner loops of sampling and selection.
#pragma once

#include "core/ranks.h"
#include "core/sampling.h"
#include "cpu/blocks.h"

namespace ortweld::cpu {

// For each of `rows` images, `points` pairs of coordinates. The results lie point by point.
struct SampleJob {
  SampleMode mode;
  const Images* images;
  const float* const* firsts;  // of each row's image
  const float *x, *y;
  int rows, points, channels;
  float* out;
};

// A row's scores come in pieces of at most this many.
inline constexpr int kMaxPiece = 1024;

// The best ranks of a row so far, best first.
struct Shortlist {
  Rank* ranks;
  int size, capacity;
  bool wants_largest;
};

inline constexpr int kDistanceColumns = 64;

struct ChoosingLoops {
  void (*sample)(const SampleJob&);
  // The squared distances from left's rows to right's columns. Each row of `right` and of `out` is
  // `stride` dense elements, which is a multiple of kDistanceColumns.
  void (*distances)(const Block& left, const float* right, int64_t stride, float* out);
  // Offers n scores, from the column `first` on. Earlier columns must have come before.
  void (*offer)(Shortlist&, const float* scores, int n, uint32_t first);
  // Lists which of n flags are set, and gives their number.
  int (*list_true)(const Bool* flags, int n, uint32_t* places);
};

}  // namespace ortweld::cpu

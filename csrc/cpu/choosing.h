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

// Whole rows of at most this many scores can be ranked side by side, each in a lane of a vector.
inline constexpr int kMaxShortRow = 256;
inline constexpr int kRankedRows = 16;  // at a time, at most

// Where the best few of each row go. Either pointer may be null.
struct BestOfRows {
  float* values;
  int64_t* indices;
  int count;
  bool wants_largest;
};

// Rows of points that are read or written in whole vectors are padded to a multiple of this.
inline constexpr int kPointsUnit = 16;

// For each of left's rows and each of right's columns, a sum over their coordinates.
struct PairSums {
  Block left;
  const float* right;  // a dense row for each coordinate
  int64_t columns, right_stride;
  float* out;
  int64_t out_stride;
};

struct ChoosingLoops {
  void (*sample)(const SampleJob&);
  void (*squared_distances)(const PairSums&);
  void (*inner_products)(const PairSums&);
  void (*rank_short_rows)(const float* scores, int rows, int n, const BestOfRows&);
  // Offers n scores, from the column `first` on. Earlier columns must have come before.
  void (*offer)(Shortlist&, const float* scores, int n, uint32_t first);
  // Lists which of n flags are set, and gives their number.
  int (*list_true)(const Bool* flags, int n, uint32_t* places);
};

}  // namespace ortweld::cpu

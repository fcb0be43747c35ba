// Samples of images, and the selection of the best or the true among scores.
#include "cpu/choosing.h"

#include "core/selection.h"
#include "cpu/simd/packing.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

constexpr int kPoints = 64, kLongestPiece = 4 * kLanes;

// What padding reads.
alignas(kCacheLine) constexpr float kZeros[kLongestPiece] = {};

// The taps of several points, an array for each corner.
struct Corners {
  uintptr_t addresses[4][kPoints];  // of the first channel
  uintptr_t moves[4][kPoints];      // all ones, or 0 for padding, which has the same zeros for all
  float weights[4][kPoints];

  // Writes kLength adjacent channels, the first of which lies `offset` bytes into each pixel.
  template <int kLength>
  ORTWELD_INLINE void interpolate(int point, uintptr_t offset, float* out) const {
    constexpr int kStep = lesser(kLength, kLanes);
    using Piece = typename VectorOf<float, kStep>::Type;
    Taps taps;
    const float* pixels[4];
    for (int k = 0; k < 4; ++k) {
      taps.weights[k] = weights[k][point];
      pixels[k] = reinterpret_cast<const float*>(addresses[k][point] + (offset & moves[k][point]));
    }
    if constexpr (kLength == 1) {
      *out = taps.interpolate([&](int k) { return *pixels[k]; });
    } else {
      for (int first = 0; first < kLength; first += kStep) {
        const auto read = [&](int k) { return *reinterpret_cast<const Piece*>(pixels[k] + first); };
        *reinterpret_cast<Piece*>(out + first) = taps.interpolate(read);
      }
    }
  }
};

template <Padding kPadding, bool kIsNearest, bool kAlignsCorners>
void find_corners_as(const SampleJob& job, int first, int n, Corners& __restrict corners) {
  const float* x = job.x + first;
  const float* y = job.y + first;
  const int32_t height = job.images->height, width = job.images->width;
  int32_t pixels[4][kPoints];
  for (int point = 0; point < n; ++point) {
    const Taps taps =
        find_taps(x[point], y[point], height, width, {kIsNearest, kPadding, kAlignsCorners});
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) {
      pixels[k][point] = taps.pixels[k];
      corners.weights[k][point] = taps.weights[k];
    }
  }
  uintptr_t images[kPoints];
  for (int point = 0, row = first / job.points; point < n; ++row) {
    const int end = lesser(n, (row + 1) * job.points - first);
    for (; point < end; ++point) images[point] = uintptr_t(job.firsts[row]);
  }
  const uintptr_t stride = job.images->planes.column_stride * sizeof(float);
  for (int k = 0; k < 4; ++k) {
    for (int point = 0; point < n; ++point) {
      const int64_t pixel = pixels[k][point];
      corners.moves[k][point] = ~(pixel >> 63);
      corners.addresses[k][point] = pixel < 0 ? uintptr_t(kZeros) : images[point] + pixel * stride;
    }
  }
}

template <Padding kPadding>
constexpr auto finder_for(SampleMode mode) {
  if (mode.is_nearest) {
    return mode.aligns_corners ? find_corners_as<kPadding, true, true>
                               : find_corners_as<kPadding, true, false>;
  }
  return mode.aligns_corners ? find_corners_as<kPadding, false, true>
                             : find_corners_as<kPadding, false, false>;
}

// Where a pixel's channels lie side by side.
void interpolate_by_pixel(const Corners& corners, int n, int channels, float* __restrict out) {
  in_pieces<kLongestPiece, 2>(channels, [&]<int kLength>(int channel) {
    for (int point = 0; point < n; ++point)
      corners.interpolate<kLength>(point, channel * sizeof(float),
                                   out + point * channels + channel);
  });
}

void interpolate_by_plane(const Corners& corners, int n, int channels, int64_t stride,
                          float* __restrict out) {
  for (int channel = 0; channel < channels; ++channel) {
    const uintptr_t offset = channel * stride * sizeof(float);
    for (int point = 0; point < n; ++point)
      corners.interpolate<1>(point, offset, out + point * channels + channel);
  }
}

void sample(const SampleJob& job) {
  using enum Padding;
  const auto find_corners = job.mode.padding == zeros    ? finder_for<zeros>(job.mode)
                            : job.mode.padding == border ? finder_for<border>(job.mode)
                                                         : finder_for<reflection>(job.mode);
  const int64_t stride = job.images->planes.row_stride;
  Corners corners;
  for (int first = 0, count = job.rows * job.points; first < count; first += kPoints) {
    const int n = lesser(kPoints, count - first);
    float* out = job.out + int64_t(first) * job.channels;
    find_corners(job, first, n, corners);
    if (stride == 1) {
      interpolate_by_pixel(corners, n, job.channels, out);
    } else {
      interpolate_by_plane(corners, n, job.channels, stride, out);
    }
  }
}

template <bool kSubtracts>
ORTWELD_INLINE Vector add_term(Vector sum, float x, Vector y) {
  if constexpr (kSubtracts) return sum + (x - y) * (x - y);
#ifdef __AVX2__
  // A product rounds as in the microkernel.
  return mad(Floats<1>(x), Floats<1>::of([=](int) { return y; }),
             Floats<1>::of([=](int) { return sum; }))[0];
#else
  return sum + x * y;
#endif
}

template <bool kSubtracts, int kRows, int kVectors>
ORTWELD_INLINE void sum_block(const PairSums& job, int64_t row, int64_t column) {
  const Block& left = job.left;
  const float* points = reinterpret_cast<const float*>(left.data) + row * left.row_stride;
  const float* right = job.right + column;
  Vector sums[kRows][kVectors] = {};
  for (int64_t depth = 0; depth < left.columns; ++depth) {
#pragma GCC unroll 16
    for (int k = 0; k < kRows * kVectors; ++k) {
      Vector& sum = sums[k / kVectors][k % kVectors];
      const float x = points[k / kVectors * left.row_stride];
      sum = add_term<kSubtracts>(sum, x, load(right + k % kVectors * kLanes));
    }
    points += left.column_stride;
    right += job.right_stride;
  }
  float* out = job.out + row * job.out_stride + column;
  const int64_t stride = job.out_stride;
#pragma GCC unroll 16
  for (int k = 0; k < kRows * kVectors; ++k)
    store(out + k / kVectors * stride + k % kVectors * kLanes, sums[k / kVectors][k % kVectors]);
}

template <bool kSubtracts>
void sum_pairs(const PairSums& job) {
  constexpr int kMostSums = kLanes == 16 ? 16 : 8;
  in_pieces<4, 2>(ceil_div(job.columns, kLanes), [&]<int kVectors>(int64_t vector) {
    in_pieces<lesser(kMostSums / kVectors, 8), 2>(job.left.rows, [&]<int kRows>(int64_t row) {
      sum_block<kSubtracts, kRows, kVectors>(job, row, vector * kLanes);
    });
  });
}

constexpr int kFlags = 64;

// A bit for each of kFlags flags.
ORTWELD_INLINE uint64_t bits_of(const Bool* flags) {
  uint64_t bits = 0;
#if defined(__AVX512F__)
  bits = _mm512_cmpneq_epi8_mask(_mm512_loadu_si512(flags), __m512i{});
#elif defined(__AVX2__)
  for (int k = 0; k < kFlags; k += 32) {
    const __m256i some = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(flags + k));
    bits |= uint64_t(~uint32_t(_mm256_movemask_epi8(_mm256_cmpeq_epi8(some, __m256i{})))) << k;
  }
#else
  // The top bit of each byte that is not 0, and then a product that lines those bits up.
  constexpr uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f;
  for (int k = 0; k < kFlags; k += 8) {
    uint64_t word;
    memcpy(&word, flags + k, sizeof(word));
    const uint64_t tops = (((word & kLowBits) + kLowBits) | word) & ~kLowBits;
    bits |= tops * 0x0002040810204081 >> 56 << k;
  }
#endif
  return bits;
}

int list_true(const Bool* flags, int n, uint32_t* places) {
  int count = 0;
  for (int first = 0; first < n; first += kFlags) {
    Bool last[kFlags];
    const bool is_whole = first + kFlags <= n;
    if (!is_whole) {
      memset(last, 0, sizeof(last));
      memcpy(last, flags + first, n - first);
    }
    for (uint64_t bits = bits_of(is_whole ? flags + first : last); bits != 0; bits &= bits - 1)
      places[count++] = first + __builtin_ctzll(bits);
  }
  return count;
}

// Keys and ranks are compared all with all, in blocks of this many.
constexpr int kGroup = 16;
constexpr int kMaxGroups = 2 * kMaxSelected;

// A key that at least `wanted` of the keys reach, and few more. They are dealt into groups, and
// that many of the groups' maxima reach it.
uint32_t find_bound(const uint32_t* keys, int n, int wanted) {
  const int groups = int(ceil_div(wanted + wanted / 2, kGroup)) * kGroup;
  if (n <= groups) return 0;
  uint32_t maxima[kMaxGroups];
  for (int group = 0; group < groups; group += kGroup) {
    uint32_t best[kGroup] = {};
    for (int first = group; first + kGroup <= n; first += groups) {
#pragma omp simd
      for (int k = 0; k < kGroup; ++k) best[k] = greater(best[k], keys[first + k]);
    }
    copy<kGroup>(maxima + group, best);
  }
  uint32_t bound = 0;
  for (int group = 0; group < groups; group += kGroup) {
    int reached[kGroup] = {};
    for (int other = 0; other < groups; ++other) {
#pragma omp simd
      for (int k = 0; k < kGroup; ++k) reached[k] += maxima[other] >= maxima[group + k];
    }
#pragma omp simd reduction(max : bound)
    for (int k = 0; k < kGroup; ++k) {
      const uint32_t key = reached[k] >= wanted ? maxima[group + k] : 0;
      bound = key > bound ? key : bound;
    }
  }
  return bound;
}

// Makes the list of the best of n ranks. Each one's place is the number of better ones, which takes
// no branch to find.
void keep_best(Shortlist& list, Rank* ranks, int n) {
  Rank sorted[kMaxSelected + 1];
  memset(ranks + n, 0, kGroup * sizeof(Rank));
  for (int first = 0; first < n; first += kGroup) {
    int64_t places[kGroup] = {};
    for (int other = 0; other < n; ++other) {
#pragma omp simd
      for (int k = 0; k < kGroup; ++k) places[k] += ranks[other] > ranks[first + k];
    }
    for (int k = 0; k < kGroup; ++k)
      sorted[lesser<int64_t>(places[k], kMaxSelected)] = ranks[first + k];
  }
  list.size = lesser(n, list.capacity);
  memcpy(list.ranks, sorted, list.size * sizeof(Rank));
}

void offer(Shortlist& list, const float* scores, int n, uint32_t first) {
  uint32_t keys[kMaxPiece], places[kMaxPiece];
  const uint32_t flip = list.wants_largest ? 0 : ~0u;
  for (int k = 0; k < n; ++k) keys[k] = key_of(scores[k], true) ^ flip;
  // A later column has to beat the list's last score.
  const auto least_key = [&] {
    return list.size < list.capacity ? 0 : uint32_t(list.ranks[list.size - 1] >> 32) + 1;
  };
  uint32_t least = greater(least_key(), find_bound(keys, n, list.capacity));
  Bool flags[kMaxPiece];
  for (int k = 0; k < n; ++k) flags[k] = keys[k] >= least;
  const int count = list_true(flags, n, places);

  // With many ties there are many candidates, so they are taken a few at a time.
  const int most = list.capacity * 2 + kGroup;
  Rank ranks[2 * kMaxSelected + 2 * kGroup];
  for (int next = 0; next < count;) {
    int size = list.size;
    memcpy(ranks, list.ranks, size * sizeof(Rank));
    for (; next < count && size < most; ++next) {
      const uint32_t place = places[next];
      ranks[size] = rank_of(keys[place], scores[place], first + place);
      size += keys[place] >= least;
    }
    keep_best(list, ranks, size);
    least = greater(least, least_key());
  }
}

using Integers = int32_t __attribute__((vector_size(kRegisterBytes)));

// A shortlist in each lane, best first. Its keys are signed, which every processor can compare.
struct Shortlists {
  Integers keys[kMaxSelected], columns[kMaxSelected];

  // Into the first `size` places. Among equal keys, the one that came first stays ahead.
  ORTWELD_INLINE void insert(Integers key, int32_t column, int size) {
    Integers moving_column = column - Integers{};
    Integers moving_key = key;
    for (int place = 0; place < size; ++place) {
      const Integers held_key = keys[place];
      const Integers held_column = columns[place];
      keys[place] = key > held_key ? moving_key : held_key;
      columns[place] = key > held_key ? moving_column : held_column;
      moving_key = key > held_key ? held_key : moving_key;
      moving_column = key > held_key ? held_column : moving_column;
    }
  }
};

// Ranks up to kLanes rows.
void rank_side_by_side(const float* scores, int rows, int n, const BestOfRows& best,
                       Shortlists& lists) {
  int32_t keys[kLanes * (kMaxShortRow + 1)];
  const uint32_t flip = best.wants_largest ? kSignBit : ~kSignBit;
  for (int k = 0; k < rows * n; ++k) keys[k] = int32_t(key_of(scores[k], true) ^ flip);
  memset(keys + rows * n, 0, kLanes * sizeof(int32_t));
  const int count = best.count;
  for (int place = 0; place < count; ++place) {
    lists.keys[place] = INT32_MIN - Integers{};
    lists.columns[place] = Integers{};
  }
  for (int first = 0; first < n; first += kLanes) {
    Integers lines[kLanes];
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row)
      memcpy(&lines[row], keys + lesser(row, rows - 1) * n + first, sizeof(Integers));
    transpose(lines);
    for (int column = first; column < lesser(first + kLanes, n); ++column)
      lists.insert(lines[column - first], column, lesser(column + 1, count));
  }
}

void rank_short_rows(const float* scores, int rows, int n, const BestOfRows& best) {
  const auto [values, indices, count, wants_largest] = best;
  Shortlists lists;
  for (int first = 0; first < rows; first += kLanes) {
    const int lanes = lesser(kLanes, rows - first);
    rank_side_by_side(scores + first * n, lanes, n, best, lists);
    for (int place = 0; place < count; ++place) {
      for (int lane = 0; lane < lanes; ++lane) {
        const int row = first + lane;
        const int column = lists.columns[place][lane];
        if (indices) indices[row * count + place] = column;
        if (values) values[row * count + place] = scores[row * n + column];
      }
    }
  }
}

}  // namespace

extern const ChoosingLoops kChoosing{sample,          sum_pairs<true>, sum_pairs<false>,
                                     rank_short_rows, offer,           list_true};

}  // namespace ortweld::cpu::ORTWELD_ISA

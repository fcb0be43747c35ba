// Products of dense matrices in cache, rounded straight into bf16. Only matmul.cc includes this.
//
// The factors were bf16. So a NaN is quiet and has a lower half of zeros, and needs no care of its
// own.
#pragma once

#include "cpu/simd/few_rows.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

// sum + a * b, in each lane.
struct OfFloats {
  static constexpr int kBytes = 2;  // of a lane, as the model has it

  static ORTWELD_INLINE Vector add(Vector sum, Vector a, Vector b) { return sum + a * b; }
};

// The same where a lane of each factor holds two depths in bf16.
struct OfSplitPairs {
  static constexpr int kBytes = 4;

  static ORTWELD_INLINE Vector add(Vector sum, Vector a, Vector b) {
    sum += Vector(Words(a) << 16) * Vector(Words(b) << 16);
    return sum + Vector(Words(a) & 0xffff0000) * Vector(Words(b) & 0xffff0000);
  }
};

#ifdef __AVX512F__
struct OfPairs {
  static constexpr int kBytes = 4;

  static ORTWELD_INLINE Vector add(Vector sum, Vector a, Vector b) { return add_pairs(sum, a, b); }
};
#endif

ORTWELD_INLINE LaneNumbers lane_numbers() {
  return __builtin_convertvector(load(kLaneNumbers), LaneNumbers);
}

// kCount floats, over and over.
template <int kCount>
ORTWELD_INLINE Vector repeated(const float* from) {
  if constexpr (kCount == kLanes) {
    return load(from);
#if defined(__AVX512F__)
  } else if constexpr (kCount == 8) {
    return _mm512_maskz_broadcast_f32x8(0xffff, _mm256_loadu_ps(from));
  } else if constexpr (kCount == 4) {
    return _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from));
#elif defined(__AVX2__)
  } else if constexpr (kCount == 4) {
    return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#endif
  } else if constexpr (kCount == 2) {
    return splat_pair(from);
  } else {
    uint32_t bits;
    memcpy(&bits, from, sizeof(bits));
    return Vector(Words{} + bits);
  }
}

template <class Terms>
ORTWELD_INLINE void prefetch_rows(const RoundedProduct& product, int64_t first, int count) {
  const int64_t row_bytes = product.depth * Terms::kBytes;
  prefetch(product.next + first * row_bytes, int(count * row_bytes));
}

// Stores two vectors, of which the second starts `apart` elements after the first.
ORTWELD_INLINE void store_rounded(uint16_t* to, Vector first, Vector second, int64_t apart) {
  const Halves halves = rounded_halves(first, second);
  const uint16_t* both = reinterpret_cast<const uint16_t*>(&halves);
  if (apart == kLanes) return copy<2 * kLanes>(to, both);
  copy<kLanes>(to, both);
  copy<kLanes>(to + apart, both + kLanes);
}

// kRows rows of one vector, or of two that lie `apart`.
template <class Terms, int kRows, int kVectors>
ORTWELD_INLINE void wide_tile(const float* a, const float* b, int64_t depth, int64_t width,
                              int64_t apart, uint16_t* out) {
  Vector sums[kRows][kVectors] = {};
  for (const float* end = a + depth; a < end; ++a, b += width) {
    const Vector factors[] = {load(b), load(b + apart)};
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vector x = repeated<1>(a + r * depth);
      for (int k = 0; k < kVectors; ++k) sums[r][k] = Terms::add(sums[r][k], x, factors[k]);
    }
  }
  // Two vectors are rounded for the price of one.
#pragma GCC unroll 8
  for (int r = 0; r < kRows; r += 3 - kVectors) {
    if (kVectors == 1 && r + 1 < kRows) {
      store_rounded(out + r * width, sums[r][0], sums[r + 1][0], width);
    } else {
      store_rounded(out + r * width, sums[r][0], sums[r][kVectors - 1], apart);
    }
  }
}

// Rows of exactly one vector.
template <class Terms>
[[gnu::noinline]] void multiply_one_vector(const RoundedProduct product) {
  const int64_t depth = product.depth;
  in_groups<8>(0, product.rows, [&]<int kRows>(int64_t row) {
    uint16_t* to = product.out + row * kLanes;
    prefetch_rows<Terms>(product, row, kRows);
    prefetch(to + 2 * kAhead<uint16_t>, kRows * kLanes * sizeof(uint16_t));
    wide_tile<Terms, kRows, 1>(product.left + row * depth, product.right, depth, kLanes, 0, to);
  });
}

// A last vector overlaps the one before.
template <class Terms>
[[gnu::noinline]] void multiply_wide(const RoundedProduct product) {
  const int64_t depth = product.depth, width = product.columns;
  const float* b = product.right;
  in_groups<kProductRows>(0, product.rows, [&]<int kRows>(int64_t row) {
    const float* left = product.left + row * depth;
    uint16_t* to = product.out + row * width;
    prefetch_rows<Terms>(product, row, kRows);
    int64_t first = 0;
    for (; first + kTileColumns <= width; first += kTileColumns) {
      prefetch(to + kRows * first + 2 * kAhead<uint16_t>, kRows * kTileColumns * sizeof(uint16_t));
      wide_tile<Terms, kRows, 2>(left, b + first, depth, width, kLanes, to + first);
    }
    const int64_t last = width - kLanes;
    if (first < last) {
      wide_tile<Terms, kRows, 2>(left, b + first, depth, width, last - first, to + first);
    } else if (first < width) {
      wide_tile<Terms, kRows, 1>(left, b + last, depth, width, 0, to + last);
    }
  });
}

// Few columns would leave lanes idle, and cost a load for each multiply-add. So each column gets
// kDepths neighbouring lanes, in one vector or with the odd columns in a second.
template <class Terms, int kDepths, int kVectors>
class ThinProduct {
 public:
  explicit ThinProduct(const RoundedProduct& product) : product_(product) {
    const int width = int(product.columns);
    const LaneNumbers lanes = lane_numbers();
    const LaneNumbers sources = lanes % kDepths * width + lanes / kDepths;
    // Integers have no division in vectors.
    const LaneNumbers rows =
        __builtin_convertvector(load(kLaneNumbers) / float(width), LaneNumbers);
    places_ = (lanes - rows * width) * kDepths + rows;
    for (int64_t d = 0; d < product.depth; d += kDepths) {
      const float* b = product.right + d * width;
      Vector* factors = factors_[d / kDepths];
      if constexpr (kVectors == 1) {
        factors[0] = permute(load(b), sources);
      } else {
        factors[0] = shuffle<Pieces<1, 0>>(load(b), load(b + width));
        factors[1] = shuffle<Pieces<1, 1>>(load(b), load(b + width));
      }
    }
  }

  // A tile stores whole vectors, so the last ones go by way of a buffer.
  [[gnu::noinline]] void run() const {
    const RoundedProduct product = product_;
    const int64_t depth = product.depth, width = product.columns;
    for (int64_t row = 0; row < product.rows; row += kRows) {
      const int64_t rest = (product.rows - row) * width;
      uint16_t* to = product.out + row * width;
      const bool has_room = rest >= (kRows - kRowsPerResult) * width + kLanes;
      uint16_t spare[kResults * kLanes];
      prefetch_rows<Terms>(product, row, kRows);
      tile(product.left + row * depth, depth, width, has_room ? to : spare);
      if (!has_room) memcpy(to, spare, lesser(rest, kRows * width) * sizeof(uint16_t));
    }
  }

 private:
  // It takes eight sums to keep the units busy, and more for pairs.
  static constexpr int kSums = greater(kDepths, kLanes == 16 ? 8 * kVectors : 8);
  static constexpr int kRows = kSums / kVectors;
  // Each kDepths sums add up to a vector of results.
  static constexpr int kResults = kSums / kDepths, kRowsPerResult = kRows / kResults;

  ORTWELD_INLINE void tile(const float* a, int64_t depth, int64_t width, uint16_t* out) const {
    Vector sums[kSums] = {};
    const auto add = [&](int64_t d, auto keep) __attribute__((always_inline)) {
      const Vector* factors = factors_[uint64_t(d) / kDepths];
#pragma GCC unroll 16
      for (int k = 0; k < kSums; ++k) {
        const Vector x = repeated<kDepths>(a + k / kVectors * depth + d);
        sums[k] = Terms::add(sums[k], keep(x), keep(factors[k % kVectors]));
      }
    };
    int64_t d = 0;
    for (; d + kDepths <= depth; d += kDepths) add(d, [](Vector x) { return x; });
    if (d < depth) {
      // What lies past the depth may be infinite, so both factors lose it.
      const auto is_inside = lane_numbers() % kDepths < int(depth - d);
      add(d, [&](Vector x) { return is_inside ? x : Vector{}; });
    }
    const auto result = [&](int k) __attribute__((always_inline)) {
      const Vector totals = sums_of<kDepths, kDepths / 2>(sums + k * kDepths);
      return kVectors == 1 && kDepths < kLanes ? permute(totals, places_) : totals;
    };
    const int64_t step = kRowsPerResult * width;
    if constexpr (kResults == 1) {
      const Vector only = result(0);
      store_rounded(out, only, only, 0);
    }
#pragma GCC unroll 4
    for (int k = 0; k + 1 < kResults; k += 2)
      store_rounded(out + k * step, result(k), result(k + 1), step);
  }

  RoundedProduct product_;
  LaneNumbers places_;  // of the results, among the totals
  Vector factors_[RoundedProduct::kMaxDepth / kDepths][kVectors];
};

// One column, and rows that take kDepth lanes each. With kIsPadded they are shorter than that. It
// gives the rows that are left over, whose sums ThinProduct makes in the same order.
template <class Terms, int kDepth, bool kIsPadded>
RoundedProduct dot_short_rows(RoundedProduct product) {
  constexpr int kRowsPerVector = kLanes / kDepth;
  const int depth = kIsPadded ? int(product.depth) : kDepth;
  const LaneNumbers lanes = lane_numbers();
  const LaneNumbers places = (lanes % kRowsPerVector) * kDepth + lanes / kRowsPerVector;
  const LaneNumbers sources = lanes / kDepth * depth + lanes % kDepth;
  const auto is_inside = lanes % kDepth < depth;
  const Vector column = is_inside ? repeated<kDepth>(product.right) : Vector{};
  const auto read = [&](const float* a) __attribute__((always_inline)) {
    if constexpr (!kIsPadded) return load(a);
    return is_inside ? kRowsPerVector > 1 ? permute(load(a), sources) : load(a) : Vector{};
  };
  const auto dots = [&](const float* a) __attribute__((always_inline)) {
    Vector sums[kDepth];
#pragma GCC unroll 16
    for (int k = 0; k < kDepth; ++k, a += kRowsPerVector * depth)
      sums[k] = Terms::add(Vector{}, read(a), column);
    if constexpr (kDepth > 1) return permute(sums_of<kDepth, kDepth / 2>(sums), places);
    return sums[0];
  };
  for (; product.rows >= 2 * kLanes; product.rows -= 2 * kLanes) {
    prefetch(product.next, 2 * kLanes * depth * Terms::kBytes);
    store_rounded(product.out, dots(product.left), dots(product.left + kLanes * depth), kLanes);
    product.left += 2 * kLanes * depth;
    product.next += 2 * kLanes * depth * Terms::kBytes;
    product.out += 2 * kLanes;
  }
  return product;
}

template <class Terms, int kDepths>
void multiply_thin(RoundedProduct product) {
  const bool is_tall_column = product.columns == 1 && product.rows >= 2 * kLanes;
  if (is_tall_column && product.depth == 1) {
    product = dot_short_rows<Terms, 1, false>(product);
  } else if (is_tall_column && product.depth == kDepths) {
    product = dot_short_rows<Terms, kDepths, false>(product);
  } else if (is_tall_column && product.depth < kDepths) {
    product = dot_short_rows<Terms, kDepths, true>(product);
  }
  if (product.rows > 0) ThinProduct<Terms, kDepths, 1>(product).run();
}

template <class Terms, int kDepths = kLanes>
void multiply_as(const RoundedProduct& product) {
  const bool suits_depth = kDepths == 2 || 2 * product.depth > kDepths;
  if (product.columns * kDepths <= kLanes && suits_depth) {
    multiply_thin<Terms, kDepths>(product);
  } else if constexpr (kDepths > 2) {
    multiply_as<Terms, kDepths / 2>(product);
  } else if (product.columns == kLanes && kLanes == 8) {
    multiply_one_vector<Terms>(product);
  } else if (product.columns <= kLanes) {
    ThinProduct<Terms, 2, 2>(product).run();
  } else {
    multiply_wide<Terms>(product);
  }
}

void multiply_rounded(const RoundedProduct& product) {
#ifdef __AVX512F__
  if (product.lanes == Lanes::pairs) return multiply_as<OfPairs>(product);
#endif
  if (product.lanes == Lanes::split_pairs) return multiply_as<OfSplitPairs>(product);
  multiply_as<OfFloats>(product);
}

}  // namespace
}  // namespace ortweld::cpu::ORTWELD_ISA

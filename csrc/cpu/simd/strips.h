// Float32 arithmetic on bf16 weights that the model stores in strips, as core/term.h describes
// them. Only matmul.cc includes this.
#pragma once

#include "cpu/simd/few_rows.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

constexpr int kVectorsPerStrip = kStripColumns / kLanes;
constexpr int kLineBytes = 2 * kStripColumns * sizeof(BFloat16);

// The even or the odd row of a part of a line.
template <int kOdd>
ORTWELD_INLINE Vector row_of_pairs(const char* from) {
  Words pairs;
  memcpy(&pairs, from, sizeof(pairs));
  return Vector(kOdd ? pairs & 0xffff0000 : pairs << 16);
}

// Where a column's first pair lies.
ORTWELD_INLINE const char* pairs_at(const Block& strips, int64_t column) {
  return strips.data + column / kStripColumns * strips.row_stride * sizeof(BFloat16) +
         column % kStripColumns * sizeof(uint32_t);
}

// A tile's columns of the right factor, which are packed on the way for the rows that come later.
struct StripPanel {
  const char* pairs[2];
  float* packed;
  bool is_odd = false;

  ORTWELD_INLINE Vector operator[](int k) const {
    const Vector vector = is_odd ? row_of_pairs<1>(pairs[k]) : row_of_pairs<0>(pairs[k]);
    store(packed + k * kLanes, vector);
    return vector;
  }
  ORTWELD_INLINE void advance() {
    for (const char*& each : pairs) each += is_odd ? kLineBytes : 0;
    packed += kTileColumns;
    is_odd = !is_odd;
  }
};

// Some of a product's m rows, in float32, and their results.
struct RowGroup {
  const float* a;
  int64_t a_stride;
  float* out;
  int64_t out_stride;
  Range rows;
  int64_t m;
};

// kRows rows times kCount neighbouring strips, whose sums stay in registers for the whole depth.
template <int kRows, int kCount>
ORTWELD_INLINE void add_strips(const RowGroup& group, const Block& strips, int64_t column) {
  constexpr int kVectors = kCount * kVectorsPerStrip;
  const int64_t bytes = strips.columns * sizeof(BFloat16);
  const int64_t apart = strips.row_stride * sizeof(BFloat16), a_stride = group.a_stride;
  const float* a = group.a + group.rows.begin * a_stride;
  const char* line = strips.data;
  // With AVX2, three rows have room for only one strip, and so too few sums to keep the units busy.
  constexpr int kChains = kRows == 3 && kLanes == 8 ? 2 : 1;
  Vector sums[kChains][kRows][kVectors] = {};
  const auto add = [&]<int kOdd>() __attribute__((always_inline)) {
    Vector weights[kVectors];
#pragma GCC unroll 16
    for (int k = 0; k < kVectors; ++k) {
      weights[k] = row_of_pairs<kOdd>(line + k / kVectorsPerStrip * apart +
                                      k % kVectorsPerStrip * kRegisterBytes);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const float x = a[r * a_stride + kOdd];
#pragma GCC unroll 16
      for (int k = 0; k < kVectors; ++k) sums[kOdd % kChains][r][k] += x * weights[k];
    }
  };
  const auto add_until = [&]<int kLocality>(int64_t end, const char* next,
                                            int64_t step) __attribute__((always_inline)) {
    for (; line < strips.data + end; line += kLineBytes, a += 2, next += step) {
#pragma GCC unroll 4
      for (int k = 0; k < kCount; ++k) __builtin_prefetch(next + k * apart, 0, kLocality);
      add.template operator()<0>();
      add.template operator()<1>();
    }
  };
  if (group.m == kRows) {
    // Near its end, each strip fetches the start of the one that will take its place.
    const int64_t ahead = lesser<int64_t>(kCount == kRuns ? 2048 : 4096, bytes);
    add_until.template operator()<3>(bytes - ahead, line + ahead, kLineBytes);
    add_until.template operator()<3>(bytes, strips.data + kCount * apart, kLineBytes);
  } else {
    // Memory would lie idle after the first group, so each fetches its share of the next strips.
    const char* share = line + kRuns * apart + bytes * group.rows.begin / group.m;
    add_until.template operator()<2>(bytes, share, ceil_div(kLineBytes * kRows, group.m));
  }
  float* out = group.out + group.rows.begin * group.out_stride + column;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r, out += group.out_stride) {
#pragma GCC unroll 16
    for (int k = 0; k < kVectors; ++k)
      store(out + k * kLanes,
            kChains == 2 ? sums[0][r][k] + sums[kChains - 1][r][k] : sums[0][r][k]);
  }
}

// As many strips at once as the registers hold, since several runs arrive faster than one.
template <int kRows, int kCount = kRuns>
void add_group(const RowGroup& group, const Block& strips, Range some) {
  if constexpr (kRows > 1) {
    if (group.rows.size() < kRows) return add_group<kRows - 1>(group, strips, some);
  }
  constexpr int kVectors = kCount * kVectorsPerStrip, kRegisters = kLanes == 16 ? 32 : 16;
  if constexpr (kCount == 1 || (kRows == 1 ? kVectors : (kRows + 1) * kVectors) + 2 <= kRegisters) {
    for (; some.size() >= kCount; some.begin += kCount) {
      add_strips<kRows, kCount>(group, strips.part(some, {0, strips.columns}),
                                some.begin * kStripColumns);
    }
  }
  if constexpr (kCount > 1) add_group<kRows, kCount / 2>(group, strips, some);
}

void stream_strips(const Block& strips, const float* a, int64_t a_stride, int64_t m, float* out,
                   int64_t out_stride) {
  constexpr int kMostRows = kLanes == 16 ? kStreamedRows : kLanes == 8 ? kProductRows : 3;
  const int64_t groups = ceil_div(m, kMostRows);
  for (int64_t first = 0; first < strips.rows; first += kRuns) {
    const Range some{first, lesser(strips.rows, first + kRuns)};
    for (int64_t k = 0; k < groups; ++k) {
      const Range rows{m * k / groups, m * (k + 1) / groups};
      add_group<kMostRows>({a, a_stride, out, out_stride, rows, m}, strips, some);
    }
  }
}

}  // namespace
}  // namespace ortweld::cpu::ORTWELD_ISA

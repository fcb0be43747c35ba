// Products of small float32 matrices, which pack nothing. Only matmul.cc includes this.
#pragma once

#include "cpu/simd/few_rows.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

template <int kLength>
struct PartOf : VectorOf<float, kLength> {};
// The compiler would keep a vector of one element in memory.
template <>
struct PartOf<1> {
  using Type = float;
};

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

// kColumns columns of a product's rows, straight from `b`. Each sum is made in the order of k.
template <int kRows, int kColumns>
void small_columns(float* out, const float* a, const float* b, int m, int k, int n, float scale) {
  constexpr int kLength = lesser(kColumns, kLanes), kCount = kColumns / kLength;
  using Part = typename PartOf<kLength>::Type;
  // One or two rows alone have too few sums to keep the units busy, so 7 and 8 are cut in halves.
  constexpr bool kIsWide = kCount > 1;
  const auto takes = [](int m) {
    return m >= kRows && !(kIsWide && kRows > 4 && (m == 7 || m == 8));
  };
  for (; takes(m); m -= kRows, a += kRows * k, out += kRows * n) {
    Part sums[kRows][kCount] = {};
    for (int d = 0; d < k; ++d) {
      // The rows may come straight from memory, so later ones arrive meanwhile.
      if constexpr (kIsWide) __builtin_prefetch(a + (2 * k + d) * kRows);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int j = 0; j < kCount; ++j) {
          // This is no function, because GCC 14 for aarch64 crashes on a Part as an argument.
          const Part factor = reinterpret_cast<const Part*>(b + d * n)[j];
          // Left to itself, the compiler fuses these only for vectors.
          if constexpr (kHasFma && kLength == 1) {
            sums[r][j] = fmaf(a[r * k + d], factor, sums[r][j]);
          } else {
            sums[r][j] += a[r * k + d] * factor;
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < kCount; ++j) reinterpret_cast<Part*>(out + r * n)[j] = sums[r][j] * scale;
    }
  }
  if constexpr (kRows > 1) {
    if (m > 0)
      small_columns<kIsWide ? kRows - 1 : ceil_div(kRows, 3), kColumns>(out, a, b, m, k, n, scale);
  }
}

// Only AVX-512 has the registers for four vectors a row.
template <int kColumns = (kLanes == 16 ? 4 : 2) * kLanes>
void small_from(int first, float* out, const float* a, const float* b, int m, int k, int n,
                float scale) {
  for (; first + kColumns <= n; first += kColumns)
    small_columns<kProductRows, kColumns>(out + first, a, b + first, m, k, n, scale);
  if constexpr (kColumns > 1) {
    // One vector that overlaps the last takes less time than several short ones.
    const bool overlaps = kColumns <= kLanes && n - first > kColumns / 2 && n >= kColumns;
    if (overlaps) return small_from<kColumns>(n - kColumns, out, a, b, m, k, n, scale);
    if (first < n) small_from<kColumns / 2>(first, out, a, b, m, k, n, scale);
  }
}

#ifdef __AVX2__
// Where several rows of both factors fit a vector, as for points in space, it makes that many rows
// of results at once. It gives the number of rows done, and may spoil those that follow.
int small_rows(float* out, const float* a, const float* b, int m, int k, int n, float scale) {
  constexpr int kLeastRows = 24;
  const int shorter = lesser(k, n), longer = greater(k, n);
  if (m < kLeastRows || shorter == 0 || longer > kLanes / 2) return 0;
  const int rows = kLanes / longer;
  LaneNumbers firsts = {}, columns = {};
  for (int row = 0, lane = 0; row < rows; ++row) {
    for (int j = 0; j < n; ++j, ++lane) {
      firsts[lane] = row * k;
      columns[lane] = j;
    }
  }
  Vector factors[kLanes / 2];
  for (int d = 0; d < k; ++d) factors[d] = permute(load_first(b + d * n, n), columns);
  int row = 0;
  for (; (m - row) * shorter >= kLanes; row += rows) {
    const Vector some = load(a + row * k);
    Vector sums = {};
#pragma GCC unroll 8
    for (int d = 0; d < kLanes / 2; ++d) {
      if (d < k) sums += permute(some, firsts + d) * factors[d];
    }
    store(out + row * n, sums * scale);
  }
  return row;
}
#else
int small_rows(float*, const float*, const float*, int, int, int, float) { return 0; }
#endif

void small_scaled(float* out, const float* a, const float* b, int m, int k, int n, float scale) {
  const int done = small_rows(out, a, b, m, k, n, scale);
  small_from(0, out + done * n, a + done * k, b, m - done, k, n, scale);
}

bool are_finite(const float* x, int count) {
  uint32_t most = 0;
  for (int j = 0; j < count; ++j) most = greater(most, bit_cast<uint32_t>(x[j]) << 1);
  return most < 0xff000000;
}

// Whether any is so near 0 that it or its products may be subnormal.
bool has_tiny(const float* x, int count) {
  const uint32_t limit = bit_cast<uint32_t>(0x1p-100f) << 1;
  uint32_t first = limit, second = limit;
  // Each minimum waits for the one before, so the two halves have their own.
  for (int j = 0; j < (count + 1) / 2; ++j) {
    first = lesser(first, (bit_cast<uint32_t>(x[j]) << 1) - 1);
    second = lesser(second, (bit_cast<uint32_t>(x[count / 2 + j]) << 1) - 1);
  }
  return lesser(first, second) < limit;
}

// Scales by 2^64 in the exponent's bits, since a multiplication would be slow itself. It gives
// false if one is too large for that.
bool lift(float* __restrict lifted, const float* x, int count) {
  constexpr uint32_t kSign = 1u << 31, kUnit = 1 << 23;
  uint32_t most = 0;
  for (int j = 0; j < count; ++j) {
    const uint32_t bits = bit_cast<uint32_t>(x[j]);
    most = greater(most, bits & ~kSign);
    // A subnormal gains a leading 1, which is then taken away.
    const bool is_subnormal = (bits & ~kSign) < kUnit;
    const uint32_t raised = bits + (64 + is_subnormal) * kUnit;
    const uint32_t leading = is_subnormal ? raised & ~(kUnit - 1) : 0;
    lifted[j] = bit_cast<float>(raised) - bit_cast<float>(leading);
  }
  return most < bit_cast<uint32_t>(0x1p63f);
}

// On Intel's processors a subnormal factor or sum takes a hundred times as long, and radial bases
// and saturated gates are full of them. So rows that have any are scaled up, and their sums down.
void small(float* out, const float* a, const float* b, int m, int k, int n, float* lifted) {
  if (lifted && has_tiny(a, m * k) && lift(lifted, a, m * k)) {
    small_scaled(out, lifted, b, m, k, n, 0x1p-64f);
    if (are_finite(out, m * n)) return;
  }
  small_scaled(out, a, b, m, k, n, 1);
}

}  // namespace
}  // namespace ortweld::cpu::ORTWELD_ISA

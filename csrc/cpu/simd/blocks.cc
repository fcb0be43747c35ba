// Copies of blocks, softmax, and rounding to bf16.
#include "cpu/simd/packing.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

#ifdef __AVX512F__
// A convolution's runs are short, so each takes one masked move.
void copy_halves(const Block& block, uint16_t* out, int64_t stride) {
  const int64_t rows = block.rows, from_stride = block.row_stride, step = block.column_stride;
  const int64_t most = 32 / step;
  for (int64_t column = 0; column < block.columns; column += most) {
    const int64_t count = lesser(most, block.columns - column);
    const auto read = __mmask32((uint64_t(1) << ((count - 1) * step + 1)) - 1);
    const uint16_t* from = reinterpret_cast<const uint16_t*>(block.data) + column * step;
    uint16_t* to = out + column;
    for (int64_t row = 0; row < rows; ++row, from += from_stride, to += stride) {
      const __m512i halves = _mm512_maskz_loadu_epi16(read, from);
      if (step == 1) {
        _mm512_mask_storeu_epi16(to, read, halves);
      } else {
        _mm512_mask_cvtepi32_storeu_epi16(to, __mmask16((1 << count) - 1), halves);
      }
    }
  }
}
#endif

#ifdef __AVX2__
// Fills a dense target with several short rows to a vector, and gives the number of rows done.
int64_t copy_short_rows(const Block& block, float* out) {
  const int64_t columns = block.columns, row_stride = block.row_stride;
  LaneNumbers picks = {};
  int rows = 0;
  int span = 0;
  for (; (rows + 1) * columns <= kLanes; ++rows) {
    const int64_t last = rows * row_stride + (columns - 1) * block.column_stride;
    if (last >= kLanes) break;
    span = int(last) + 1;
    for (int k = 0; k < columns; ++k)
      picks[rows * columns + k] = int(rows * row_stride + k * block.column_stride);
  }
  const float* from = reinterpret_cast<const float*>(block.data);
  int64_t row = 0;
  for (; rows > 0 && (block.rows - row) * columns >= kLanes; row += rows) {
    const Vector vector = permute(load_first(from + row * row_stride, span), picks);
    memcpy(out + row * columns, &vector, sizeof(vector));
  }
  return row;
}
#endif

// Transposes a square of registers at a time. A last square overlaps the one before.
void copy_transposed(const Block& block, float* out, int64_t stride) {
  const float* from = reinterpret_cast<const float*>(block.data);
  for (int64_t next_column = 0; next_column < block.columns; next_column += kLanes) {
    const int64_t column = lesser(next_column, block.columns - kLanes);
    for (int64_t next_row = 0; next_row < block.rows; next_row += kLanes) {
      const int64_t row = lesser(next_row, block.rows - kLanes);
      Vector lines[kLanes];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k)
        lines[k] = ORTWELD_ISA::load(from + (column + k) * block.column_stride + row);
      transpose(lines);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k)
        ORTWELD_ISA::store(out + (row + k) * stride + column, lines[k]);
    }
  }
}

#ifdef __AVX2__
// The same for at most kLines rows, which are interleaved. The other lines are never computed.
template <int kLines>
void copy_deinterleaved(const Block& block, float* out, int64_t stride) {
  const float* from = reinterpret_cast<const float*>(block.data);
  const int64_t rows = block.rows, step = block.column_stride;
  // The processor's own prefetch stops whenever the caller turns to other work.
  constexpr int kAhead = 4096;
  for (int64_t next_column = 0; next_column < block.columns; next_column += kLanes) {
    const int64_t column = lesser(next_column, block.columns - kLanes);
    Vector lines[kLanes];
#pragma GCC unroll 16
    for (int k = 0; k < kLanes; ++k) {
      const float* column_k = from + (column + k) * step;
      __builtin_prefetch(column_k + kAhead, 0, 2);
      lines[k] = load_first(column_k, int(rows));
    }
    transpose(lines);
#pragma GCC unroll 16
    for (int k = 0; k < kLines; ++k) {
      if (k < rows) ORTWELD_ISA::store(out + k * stride + column, lines[k]);
    }
  }
}

// The same for fewer columns than a register has, into a dense target. Each row's vector reaches
// into the next rows, so it leaves the last ones and gives the number of rows done.
int64_t copy_interleaved(const Block& block, float* out) {
  const float* from = reinterpret_cast<const float*>(block.data);
  const int64_t columns = block.columns, step = block.column_stride;
  const int64_t rows = block.rows - (kLanes - 1) / columns;
  for (int64_t row = 0; row < rows; row += kLanes) {
    const int count = int(lesser<int64_t>(rows - row, kLanes));
    Vector lines[kLanes];
#pragma GCC unroll 16
    for (int k = 0; k < kLanes; ++k)
      lines[k] = k < columns ? load_first(from + k * step + row, count) : Vector{};
    transpose(lines);
#pragma GCC unroll 16
    for (int k = 0; k < kLanes; ++k) {
      if (k < count) ORTWELD_ISA::store(out + (row + k) * columns, lines[k]);
    }
  }
  return greater<int64_t>(rows, 0);
}
#endif

// The second vector starts one element early, so that nothing is read past the last even one.
template <int kLength>
struct EvenLanes {
  static constexpr int at(int k) { return 2 * k + (2 * k >= kLength); }
};

template <int kLength, int kStep, class T>
ORTWELD_INLINE void copy_piece(T* to, const T* from) {
  if constexpr (kStep == 1 || kLength == 1) {
    copy<kLength>(to, from);
  } else {
    // GCC 14 for aarch64 crashes on an unaligned vector as an argument.
    typedef T Piece __attribute__((vector_size(sizeof(T) * kLength)));
    Piece first, second;
    memcpy(&first, from, sizeof(first));
    memcpy(&second, from + kLength - 1, sizeof(second));
    const Piece even = shuffle<EvenLanes<kLength>>(first, second);
    memcpy(to, &even, sizeof(even));
  }
}

// In the longest pieces that fit a row. Its last piece overlaps the one before.
template <int kLength, int kStep, class T>
void copy_in_pieces(const Block& block, T* __restrict out, int64_t stride) {
  const int64_t last = block.columns - kLength;
  if constexpr (kLength > 1) {
    if (last < 0) return copy_in_pieces<kLength / 2, kStep>(block, out, stride);
  }
  const T* from = reinterpret_cast<const T*>(block.data);
  const int64_t from_stride = block.row_stride;
  for (int64_t row = block.rows; row > 0; --row, from += from_stride, out += stride) {
    for (int64_t next = 0; next < last + kLength; next += kLength) {
      const int64_t k = lesser(next, last);
      copy_piece<kLength, kStep>(out + k, from + k * kStep);
    }
  }
}

template <class T>
void copy_as(const Block& given, T* __restrict out, int64_t stride) {
  Block block = given;
  // A single column is one long row.
  if (block.columns == 1 && stride == 1) block = block.flipped();
  const int64_t step = block.column_stride, n = block.columns;
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 2) {
    if ((step == 1 && n <= 64) || step == 2) return copy_halves(block, out, stride);
  }
#endif
  if (sizeof(T) == sizeof(float) && block.row_stride == 1 && step > 2 &&
      lesser(block.rows, n) >= kLanes) {
    return copy_transposed(block, reinterpret_cast<float*>(out), stride);
  }
  int64_t row = 0;
#ifdef __AVX2__
  if constexpr (sizeof(T) == sizeof(float)) {
    if (block.row_stride == 1 && step > 2 && block.rows > 2 && n >= kLanes) {
      const auto loop =
          block.rows > kLanes / 2 ? copy_deinterleaved<kLanes> : copy_deinterleaved<kLanes / 2>;
      return loop(block, reinterpret_cast<float*>(out), stride);
    }
    if (block.row_stride == 1 && step > kLanes / 2 && n > 2 && n < kLanes && stride == n) {
      row = copy_interleaved(block, reinterpret_cast<float*>(out));
    } else if (n < kLanes && stride == n && block.rows >= 16 && block.row_stride >= 0 &&
               step >= 0) {
      row = copy_short_rows(block, reinterpret_cast<float*>(out));
    }
  }
#endif
  block.rows -= row;
  block.data += row * block.row_stride * sizeof(T);
  out += row * stride;
  if (step == 1 && n > 0 && n <= 256) return copy_in_pieces<16, 1>(block, out, stride);
  if (step == 2 && n > 0 && sizeof(T) == 2)
    return copy_in_pieces<16 / sizeof(T), 2>(block, out, stride);
  const T* from = reinterpret_cast<const T*>(block.data);
  for (row = 0; row < block.rows; ++row, from += block.row_stride, out += stride) {
    if (step == 0) {
      const T value = *from;
#pragma GCC unroll 4
      for (int64_t k = 0; k < n; ++k) out[k] = value;
    } else if (step == 1) {
      memcpy(out, from, n * sizeof(T));
    } else if (step == 2) {
      for (int64_t k = 0; k < n; ++k) out[k] = from[2 * k];
    } else {
      for (int64_t k = 0; k < n; ++k) out[k] = from[k * step];
    }
  }
}

void copy_block(const Block& from, char* to, int64_t stride) {
  visit_bits(from.type,
             [&](auto tag) { copy_as(from, reinterpret_cast<decltype(tag)*>(to), stride); });
}

#ifdef __AVX2__
using Group = Floats<4>;
ORTWELD_INLINE Group load(const float* from) { return Group::load(from); }
ORTWELD_INLINE void store(float* to, Group group) { group.store(to); }
#else
using Group = float;
ORTWELD_INLINE Group load(const float* from) { return *from; }
ORTWELD_INLINE void store(float* to, Group group) { *to = group; }
#endif

// 2^64 * e^x for x <= 0. The factor, which the division by the sum removes, keeps it clear of the
// subnormals. A masked score gives 0.
ORTWELD_INLINE Group decay(Group x) {
  using namespace elementary;
  const Group lowest = -104.0f, rounder = kRounder + 64, held = greater(x, lowest);
  const Group shifted = mad(held, Group(1.442695f), rounder);
  const Group weight = exp_mantissa(held, shifted - rounder) * low_bits_as_exponent(shifted);
  return if_less(x, lowest, Group(0.0f), weight);
}

constexpr int kSize = 64;

template <int kHalf = kSize / 2, class Combine>
ORTWELD_INLINE float fold(float* lanes, Combine combine) {
#pragma omp simd
  for (int k = 0; k < kHalf; ++k) lanes[k] = combine(lanes[k], lanes[k + kHalf]);
  if constexpr (kHalf > 1) return fold<kHalf / 2>(lanes, combine);
  return lanes[0];
}

// A NaN may be missed as the maximum, but it reaches the sum and so the whole row.
void softmax(float* row, int64_t n) {
  constexpr int kGroup = sizeof(Group) / sizeof(float);
  const int64_t whole = n / kSize * kSize;
  float tail[kSize], lanes[kSize];
  for (float& x : tail) x = -elementary::infinity();
  memcpy(tail, row + whole, (n - whole) * sizeof(float));

  memcpy(lanes, tail, sizeof(lanes));
  for (int64_t first = 0; first < whole; first += kSize) {
#pragma omp simd
    for (int k = 0; k < kSize; ++k) lanes[k] = ortweld::greater(lanes[k], row[first + k]);
  }
  const float top = fold(lanes, [](float a, float b) { return ortweld::greater(a, b); });

  memset(lanes, 0, sizeof(lanes));
  for (int64_t first = 0; first < n; first += kSize) {
    float* x = first < whole ? row + first : tail;
    for (int k = 0; k < kSize; k += kGroup) {
      const Group weight = decay(load(x + k) - top);
      store(x + k, weight);
      store(lanes + k, load(lanes + k) + weight);
    }
  }
  memcpy(row + whole, tail, (n - whole) * sizeof(float));
  const float scale = 1 / fold(lanes, [](float a, float b) { return a + b; });
  for (int64_t k = 0; k < n; ++k) row[k] *= scale;
}

#ifdef __AVX2__
ORTWELD_INLINE bool has_nan(Group x) {
#ifdef __AVX512F__
  const __mmask16 first = _mm512_cmp_ps_mask(x[0], x[1], _CMP_UNORD_Q);
  return !_kortestz_mask16_u8(first, _mm512_cmp_ps_mask(x[2], x[3], _CMP_UNORD_Q));
#else
  const __m256 first = _mm256_cmp_ps(x[0], x[1], _CMP_UNORD_Q);
  return _mm256_movemask_ps(_mm256_or_ps(first, _mm256_cmp_ps(x[2], x[3], _CMP_UNORD_Q)));
#endif
}

ORTWELD_INLINE void store_rounded(uint32_t* to, Vector a, Vector b) {
  *reinterpret_cast<VectorBits*>(to) = rounded_bits(a) & 0xffff0000;
  *reinterpret_cast<VectorBits*>(to + kLanes) = rounded_bits(b) & 0xffff0000;
}

ORTWELD_INLINE void store_rounded(uint16_t* to, Vector a, Vector b) {
  const Halves halves = rounded_halves(a, b);
  memcpy(to, &halves, sizeof(halves));
}
#endif

// NaNs would take a third of the instructions, so vectors are rounded until the first of them.
template <class Bits>
void round_to_bf16(void* out, const void* floats, const void*, const void*, int n) {
  Bits* __restrict to = static_cast<Bits*>(out);
  const float* from = static_cast<const float*>(floats);
  int k = 0;
#ifdef __AVX2__
  for (; k + 4 * kLanes <= n; k += 4 * kLanes) {
    const Group x = load(from + k);
    if (has_nan(x)) break;
    store_rounded(to + k, x[0], x[1]);
    store_rounded(to + k + 2 * kLanes, x[2], x[3]);
  }
#endif
  for (; k < n; ++k) {
    const uint32_t bits = BFloat16::rounded_bits(from[k]) & 0xffff0000;
    const Bits kept = Bits(bits >> (32 - 8 * sizeof(Bits)));
    memcpy(to + k, &kept, sizeof(kept));
  }
}

}  // namespace

extern const BlockLoops kBlocks{copy_block, softmax, round_to_bf16<uint32_t>,
                                round_to_bf16<uint16_t>};

}  // namespace ortweld::cpu::ORTWELD_ISA

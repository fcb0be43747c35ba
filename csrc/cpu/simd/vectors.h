// Pieces of loops, for the instruction set that is being compiled.
#pragma once

#include "cpu/simd.h"

namespace ortweld::cpu::ORTWELD_ISA {

inline constexpr int kCacheLine = 64;

// Rows are short, so fixed pieces beat the loops that the compiler and the C library set up for
// long ones. Calls piece.operator()<kLength>(first) until `length` is covered.
template <int kLength, class Piece>
ORTWELD_INLINE void in_pieces(int length, Piece&& piece, int first = 0) {
  for (; first + kLength <= length; first += kLength) piece.template operator()<kLength>(first);
  if constexpr (kLength > 1) {
    if (first < length) in_pieces<kLength / 4>(length, piece, first);
  }
}

#if defined(__AVX512F__)
inline constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kRegisterBytes = 32;
#else
inline constexpr int kRegisterBytes = 16;
#endif

// A few elements at any address. Left to itself, the compiler makes short loops into calls.
template <class T, int kLength>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLength), aligned(1), may_alias));
};

template <int kLength, class T>
ORTWELD_INLINE void copy(T* to, const T* from) {
  constexpr int kStep = lesser<int>(kLength, kRegisterBytes / sizeof(T));
  using Vector = typename VectorOf<T, kStep>::Type;
#pragma GCC unroll 16
  for (int k = 0; k < kLength; k += kStep) {
    *reinterpret_cast<Vector*>(to + k) = *reinterpret_cast<const Vector*>(from + k);
  }
}

ORTWELD_INLINE void prefetch(const void* row, int bytes) {
  for (int k = 0; k < bytes; k += kCacheLine) __builtin_prefetch(static_cast<const char*>(row) + k);
}

}  // namespace ortweld::cpu::ORTWELD_ISA

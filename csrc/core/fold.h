// Whole-tensor reductions, as a program's predicate uses them.
#pragma once

#include "core/arithmetic.h"

namespace ortweld {

enum class Fold { sum, mean, max, min };

template <class T>
struct FoldTotalOf {
  using Type = int64_t;
};
template <>
struct FoldTotalOf<float> {
  using Type = double;
};
template <>
struct FoldTotalOf<double> {
  using Type = double;
};

// Short runs are folded in T, and their results in the 8-byte Total.
template <Fold kFold, class T>
struct Folder {
  using Total = typename FoldTotalOf<T>::Type;

  static ORTWELD_INLINE T identity() {
    if constexpr (kFold == Fold::sum || kFold == Fold::mean) {
      return 0;
    } else if constexpr (kFloating<T>) {
      return kFold == Fold::max ? -elementary::infinity() : elementary::infinity();
    } else if constexpr (kSame<T, Bool>) {
      return kFold == Fold::min;
    } else {
      return T((BitsOf<T>(1) << (8 * sizeof(T) - 1)) - (kFold == Fold::min));
    }
  }

  template <class U>
  static ORTWELD_INLINE U combine(U a, U b) {
    return kFold == Fold::max ? op::max(a, b) : kFold == Fold::min ? op::min(a, b) : op::add(a, b);
  }

  // The mean of nothing is 0, as on stock ONNX Runtime.
  static ORTWELD_INLINE T finish(Total total, int64_t count) {
    return T(kFold == Fold::mean && count > 0 ? total / Total(count) : total);
  }
};

}  // namespace ortweld

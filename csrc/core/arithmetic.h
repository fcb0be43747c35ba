// What each opcode computes for one element, on the CPU and on the GPU. Nothing here can trap:
// integers wrap, and integer division by zero gives 0.
#pragma once

#include "core/elementary.h"
#include "core/narrow.h"

namespace ortweld::op {

#define ORTWELD_OP   \
  template <class T> \
  ORTWELD_INLINE

// clang-format off
template <class T> struct WrappingOf { using Type = BitsOf<T>; };
template <> struct WrappingOf<float> { using Type = float; };
template <> struct WrappingOf<double> { using Type = double; };
template <class T> using Wrapping = typename WrappingOf<T>::Type;

ORTWELD_OP T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
ORTWELD_OP T sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
ORTWELD_OP T mul(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
ORTWELD_OP T neg(T a) { return T(-Wrapping<T>(a)); }
ORTWELD_OP T max(T a, T b) { return (b > a) | (b != b) ? b : a; }
ORTWELD_OP T min(T a, T b) { return (b < a) | (b != b) ? b : a; }
ORTWELD_OP T sign(T a) { return a != a ? a : T(a > 0) - T(a < 0); }
ORTWELD_OP T reciprocal(T a) { return T(1) / a; }

ORTWELD_OP Bool eq(T a, T b) { return a == b; }
ORTWELD_OP Bool lt(T a, T b) { return a < b; }
ORTWELD_OP Bool le(T a, T b) { return a <= b; }
ORTWELD_OP Bool gt(T a, T b) { return a > b; }
ORTWELD_OP Bool ge(T a, T b) { return a >= b; }
ORTWELD_OP Bool is_nan(T a) { return a != a; }
ORTWELD_OP Bool logical_and(T a, T b) { return (a != 0) & (b != 0); }
ORTWELD_OP Bool logical_or(T a, T b) { return (a != 0) | (b != 0); }
ORTWELD_OP Bool logical_xor(T a, T b) { return (a != 0) != (b != 0); }
ORTWELD_OP Bool logical_not(T a) { return a == 0; }

ORTWELD_OP T bitwise_and(T a, T b) { return a & b; }
ORTWELD_OP T bitwise_or(T a, T b) { return a | b; }
ORTWELD_OP T bitwise_xor(T a, T b) { return a ^ b; }
ORTWELD_OP T bitwise_not(T a) { return ~a; }
// A count that is negative or too large shifts every bit out.
ORTWELD_OP T shift_left(T a, T b) { return BitsOf<T>(b) < 8 * sizeof(T) ? T(BitsOf<T>(a) << b) : T(0); }
ORTWELD_OP T shift_right(T a, T b) { return a >> lesser<BitsOf<T>>(b, 8 * sizeof(T) - 1); }

ORTWELD_OP T sqrt(T a) { if constexpr (kSame<T, float>) return sqrtf(a); else return ::sqrt(a); }
ORTWELD_OP T floor(T a) { if constexpr (kSame<T, float>) return floorf(a); else return ::floor(a); }
ORTWELD_OP T ceil(T a) { if constexpr (kSame<T, float>) return ceilf(a); else return ::ceil(a); }
ORTWELD_OP T round(T a) { if constexpr (kSame<T, float>) return rintf(a); else return ::rint(a); }

ORTWELD_OP T exp(T a) { return elementary::exp(a); }
ORTWELD_OP T expm1(T a) { return elementary::expm1(a); }
ORTWELD_OP T log(T a) { return elementary::log(a); }
ORTWELD_OP T log1p(T a) { return elementary::log1p(a); }
ORTWELD_OP T sin(T a) { return elementary::sin(a); }
ORTWELD_OP T cos(T a) { return elementary::cos(a); }
ORTWELD_OP T tan(T a) { return elementary::tan(a); }
ORTWELD_OP T asin(T a) { return elementary::asin(a); }
ORTWELD_OP T acos(T a) { return elementary::acos(a); }
ORTWELD_OP T atan(T a) { return elementary::atan(a); }
ORTWELD_OP T sinh(T a) { return elementary::sinh(a); }
ORTWELD_OP T cosh(T a) { return elementary::cosh(a); }
ORTWELD_OP T asinh(T a) { return elementary::asinh(a); }
ORTWELD_OP T acosh(T a) { return elementary::acosh(a); }
ORTWELD_OP T atanh(T a) { return elementary::atanh(a); }
ORTWELD_OP T tanh(T a) { return elementary::tanh(a); }
ORTWELD_OP T sigmoid(T a) { return elementary::sigmoid(a); }
ORTWELD_OP T erf(T a) { return elementary::erf(a); }

ORTWELD_OP T relu(T a) { return a < 0 ? T(0) : a; }
ORTWELD_OP T leaky_relu(T a, T slope) { return a < 0 ? mul(a, slope) : a; }
ORTWELD_OP T elu(T a, T alpha) { return a < 0 ? alpha * expm1(a) : a; }
ORTWELD_OP T selu(T a, T alpha, T gamma) { return gamma * elu(a, alpha); }
ORTWELD_OP T celu(T a, T alpha) { return a < 0 ? alpha * expm1(a / alpha) : a; }
ORTWELD_OP T thresholded_relu(T a, T alpha) { return a > alpha ? a : T(0); }
ORTWELD_OP T shrink(T a, T bias, T lambd) { return a < -lambd ? a + bias : a > lambd ? a - bias : T(0); }
ORTWELD_OP T swish(T a, T alpha) { return elementary::swish(a, alpha); }
ORTWELD_OP T mish(T a) { return elementary::mish(a); }
// clang-format on

ORTWELD_OP T abs(T a) {
  if constexpr (kFloating<T>) {
    return elementary::magnitude(a);
  } else {
    return a < 0 ? neg(a) : a;
  }
}

ORTWELD_OP T div(T a, T b) {
  if constexpr (kFloating<T>) {
    return a / b;
  } else {
    return b == 0 ? 0 : b == -1 ? neg(a) : a / b;
  }
}

// The remainder with the sign of the dividend.
ORTWELD_OP T fmod(T a, T b) {
  if constexpr (kFloating<T>) {
    return T(::fmod(double(a), double(b)));
  } else {
    return b == 0 || b == -1 ? 0 : a % b;
  }
}

// The remainder with the sign of the divisor.
ORTWELD_OP T mod(T a, T b) {
  const T remainder = fmod(a, b);
  return remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
}

ORTWELD_OP T pow(T a, T b) {
  if constexpr (kFloating<T>) {
    return elementary::pow(a, b);
  } else {
    if (b < 0 && a != 1 && a != -1) return 0;
    T result = 1;
    for (BitsOf<T> rest = b < 0 ? b & 1 : b; rest != 0; rest >>= 1, a = mul(a, a)) {
      if (rest & 1) result = mul(result, a);
    }
    return result;
  }
}

ORTWELD_OP Bool is_inf(T a, T negative, T positive) {
  const T infinity = elementary::infinity();
  return ((a == -infinity) & (negative != 0)) | ((a == infinity) & (positive != 0));
}

ORTWELD_OP T softplus(T a) { return relu(a) + elementary::log1p_of_fraction(exp(-abs(a))); }

ORTWELD_OP T softsign(T a) { return a / (T(1) + abs(a)); }

// Multiplying by zero gives -inf the NaN that ONNX's formula gives it.
ORTWELD_OP T gelu_from_tail(T a, T tail) { return a < 0 ? T(0) * a - tail : a == 0 ? a : a - tail; }

ORTWELD_OP T gelu(T a) { return gelu_from_tail(a, elementary::weighted_normal_tail(abs(a))); }

ORTWELD_OP T gelu_tanh(T a) {
  return gelu_from_tail(a, elementary::weighted_logistic_tail(abs(a)));
}

ORTWELD_OP T hard_sigmoid(T a, T alpha, T beta) {
  return lesser(greater(elementary::mad(alpha, a, beta), T(0)), T(1));
}

ORTWELD_OP T hard_swish(T a) { return a > 3 ? a : a * (relu(a + T(3)) / T(6)); }

#undef ORTWELD_OP

// ONNX's Cast. A narrow result is rounded but stays wide.
template <class To, bool kSaturate = false, class From>
ORTWELD_INLINE Wide<To> cast(From a) {
  if constexpr (kNarrow<To>) {
    return To::narrow(float(a), kSaturate).widen();
  } else if constexpr (kSame<To, Bool>) {
    return a != 0;
  } else if constexpr (kFloating<From> && !kFloating<To>) {
    // ONNX leaves values out of range undefined; they get the lowest integer, as on x86.
    const From limit = From(BitsOf<To>(1) << (8 * sizeof(To) - 1));
    return To((a > -limit) & (a < limit) ? a : -limit);
  } else {
    return To(a);
  }
}

}  // namespace ortweld::op

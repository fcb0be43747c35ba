// Elementary functions. The float32 ones have no branches, so that loops over them vectorize;
// their coefficients are minimax fits on the interval named. float64 mostly uses the C library.
#pragma once

#include "core/portable.h"

namespace ortweld::elementary {

// a*b + c with the product exact. Without the instruction, float64 holds the product.
ORTWELD_INLINE float mad(float a, float b, float c) {
#if defined(__CUDACC__) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return fmaf(a, b, c);
#else
  return float(double(a) * b + c);
#endif
}
ORTWELD_INLINE double mad(double a, double b, double c) { return fma(a, b, c); }

template <class T, class Coefficient, class... Rest>
ORTWELD_INLINE T polynomial(T x, Coefficient constant, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant;
  } else if constexpr (kSame<T, double>) {
    return polynomial(x, higher...) * x + constant;
  } else {
    return mad(polynomial(x, higher...), x, constant);
  }
}

ORTWELD_INLINE float magnitude(float x) { return fabsf(x); }
ORTWELD_INLINE double magnitude(double x) { return fabs(x); }
ORTWELD_INLINE float infinity() { return bit_cast<float>(0x7f800000); }
ORTWELD_INLINE float not_a_number() { return bit_cast<float>(0x7fc00000); }
ORTWELD_INLINE float power_of_two(int32_t n) { return bit_cast<float>(uint32_t(n + 127) << 23); }

// a / b, for a b from 1 to 2^100. A GPU then needs no branch for extreme exponents.
template <class F>
ORTWELD_INLINE F moderate_quotient(F a, F b) {
  return a / b;
}
#ifdef __CUDA_ARCH__
ORTWELD_INLINE float moderate_quotient(float a, float b) {
  const float inverse = __fdividef(1.0f, b), rough = a * inverse;
  return mad(mad(-rough, b, a), inverse, rough);
}
#endif

// e^x = 2^exponent * (1 + fraction)
struct Exponential {
  int32_t exponent;
  float fraction;
};

// e^(x + tail) / 2^n - 1, where `tail` is the part of the argument that rounding took from x.
template <class F>
ORTWELD_INLINE F exp_fraction(F x, F tail, F n) {
  const F r = mad(n, -0x1.62e4p-1f, x) + mad(n, -1.4286068e-6f, tail);
  const F p = polynomial(r, 0.5f, 0.16666667f, 0.041666523f, 0.008333245f, 0.0013929715f,
                         0.00019909505f);  // (e^r - 1 - r) / r^2 on [-0.35, 0.35]
  return mad(p, r * r, r);
}

ORTWELD_INLINE Exponential split_exp(float x, float tail) {
  const float rounder = 0x1.8p23f;
  const float shifted = mad(x, 1.442695f, rounder);
  return {int32_t(bit_cast<uint32_t>(shifted) - bit_cast<uint32_t>(rounder)),
          exp_fraction(x, tail, shifted - rounder)};
}

// The commonest functions are templates, for an F that is float or the CPU's vector of floats. Each
// has these three, mad, magnitude, lesser and greater.
ORTWELD_INLINE float with_sign_of(float positive, float x) { return copysignf(positive, x); }
ORTWELD_INLINE float if_less(float a, float b, float then, float otherwise) {
  return a < b ? then : otherwise;
}
ORTWELD_INLINE float low_bits_as_exponent(float x) {
  return bit_cast<float>(bit_cast<uint32_t>(x) << 23);
}

// Adding this rounds to a whole number n, whose low_bits_as_exponent is then 2^n.
inline constexpr float kRounder = 0x1.8p23f + 127;

// e^x / 2^n
template <class F>
ORTWELD_INLINE F exp_mantissa(F x, F n) {
  const F r = mad(n, 1.9046543e-9f, mad(n, -0.6931472f, x));
  return polynomial(r, 1.0f, 1.0f, 0.49999994f, 0.16666521f, 0.04166839f, 0.008368735f,
                    0.0013814559f);  // e^r on [-0.347, 0.347]
}

// Two factors of about 2^(n/2), so that the result rounds into the subnormals only at the end.
template <class F>
ORTWELD_INLINE F exp(F x) {
  x = lesser(greater(x, F(-120.0f)), F(90.0f));
  const F shifted = mad(x, 1.442695f, kRounder), n = shifted - kRounder;
  const F half = mad(n, 0.5f, kRounder), rest = shifted - (half - kRounder);
  return exp_mantissa(x, n) * low_bits_as_exponent(half) * low_bits_as_exponent(rest);
}

// factor * e^(x + tail), likewise.
template <class F>
ORTWELD_INLINE F scaled_exp(F factor, F x, F tail) {
  x = lesser(greater(x, F(-120.0f)), F(90.0f));
  const F shifted = mad(x, 1.442695f, kRounder), n = shifted - kRounder;
  const F half = mad(n, 0.5f, kRounder), rest = shifted - (half - kRounder);
  return mad(factor, exp_fraction(x, tail, n), factor) * low_bits_as_exponent(half) *
         low_bits_as_exponent(rest);
}
ORTWELD_INLINE double scaled_exp(double factor, double x, double tail) {
  factor = mad(factor, tail, factor);
  if (x > -700) return factor * ::exp(x);
  const double root = ::exp(0.5 * x);
  return factor * root * root;
}

// Scaled by 2^-64 above and below the line, no step overflows.
template <class F>
ORTWELD_INLINE F sigmoid(F x) {
  x = lesser(greater(-x, F(-30.0f)), F(105.0f));
  const F shifted = mad(x, 1.442695f, kRounder - 64), n = shifted - (kRounder - 64);
  const F sum = mad(exp_mantissa(x, n), low_bits_as_exponent(shifted), 0x1p-64f);
#ifdef __CUDA_ARCH__
  float inverse;  // within 1 ulp, at a fraction of a division's cost
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(sum));
  return 0x1p-64f * inverse;
#else
  // A quotient that underflows to 0 is as slow as a subnormal one.
  return if_less(F(104.0f), x, F(0.0f), F(0x1p-64f)) / sum;
#endif
}

#ifdef __CUDACC__

ORTWELD_INLINE double exp(double x) { return ::exp(x); }
ORTWELD_INLINE double tanh(double x) { return ::tanh(x); }

#else

// e^x = 2^n * (1 + fraction), with n + bias in the low bits of `biased`. The C library's functions
// do not vectorize.
struct LongExponential {
  uint64_t biased;
  double fraction;
};

ORTWELD_INLINE LongExponential long_exp(double x, int bias) {
  const double rounder = 0x1.8p52 + bias;
  const double shifted = x * 1.4426950408889634 + rounder, n = shifted - rounder;
  const double r = (x - n * 0x1.62e42feep-1) - n * 0x1.a39ef35793c76p-33, square = r * r;
  const double even =
      polynomial(square, 1.0 / 2, 1.0 / 24, 1.0 / 720, 1.0 / 40320, 1.0 / 3628800, 1.0 / 479001600);
  const double odd = polynomial(square, 1.0 / 6, 1.0 / 120, 1.0 / 5040, 1.0 / 362880,
                                1.0 / 39916800, 1.0 / 6227020800);
  return {bit_cast<uint64_t>(shifted), r + square * (even + r * odd)};
}

ORTWELD_INLINE double exp(double x) {
  const LongExponential e = long_exp(lesser(greater(x, -750.0), 710.0), 2 * 1023);
  const uint64_t half = e.biased >> 1;
  return (1 + e.fraction) * bit_cast<double>(half << 52) *
         bit_cast<double>((e.biased - half) << 52);
}

ORTWELD_INLINE double tanh(double x) {
  const LongExponential e = long_exp(2 * lesser(magnitude(x), 20.0), 1023);
  const double scale = bit_cast<double>(e.biased << 52),
               less_one = scale * e.fraction + (scale - 1);
  return copysign(less_one / (less_one + 2), x);
}

#endif

ORTWELD_INLINE double sigmoid(double x) {
  const double e = exp(-magnitude(x));
  return (x < 0 ? e : 1) / (1 + e);
}

ORTWELD_INLINE float expm1(float x) {
  const Exponential e = split_exp(lesser(greater(x, -20.0f), 88.8f), -0.0f);
  const float half_scale = power_of_two(int32_t(uint32_t(e.exponent) - 1));
  const float y = 2.0f * mad(half_scale, e.fraction, half_scale - 0.5f);
  return magnitude(x) < 0x1p-25f ? x : y;
}
ORTWELD_INLINE double expm1(double x) { return ::expm1(x); }

// log(x) + tail - bias * log(2), for a normal, positive x.
ORTWELD_INLINE float log_of_normal(float x, float tail, float bias) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  const int32_t exponent =
      int32_t(bits - 0x3f3504f3) >> 23;  // leaves a mantissa within sqrt(2) of 1
  const float f = bit_cast<float>(bits - (uint32_t(exponent) << 23)) - 1.0f;
  const float n = float(exponent) - bias;
  const float p = polynomial(f, -0.49999997f, 0.3333333f, -0.2500096f, 0.20001166f, -0.16619915f,
                             0.14203404f, -0.13198994f, 0.12758568f,
                             -0.0750785f);  // (log(1 + f) - f) / f^2 on [-0.293, 0.415]
  return mad(n, 0.6931472f, mad(p, f * f, tail) + f);
}

// The logarithm of x where it is not finite, else y.
ORTWELD_INLINE float with_log_limits(float x, float y) {
  y = x < infinity() ? y : x;
  y = x == 0 ? -infinity() : y;
  return x < 0 ? not_a_number() : y;
}

ORTWELD_INLINE float log(float x) {
  const bool subnormal = x < 0x1p-126f;
  return with_log_limits(x, log_of_normal(subnormal ? x * 0x1p23f : x, 0, subnormal ? 23.0f : 0));
}
ORTWELD_INLINE double log(double x) { return ::log(x); }

ORTWELD_INLINE float log1p(float x) {
  const float sum = 1.0f + x;
  const float y = with_log_limits(sum, log_of_normal(sum, (x - (sum - 1.0f)) / sum, 0));
  return x == 0 ? x : y;
}
ORTWELD_INLINE double log1p(double x) { return ::log1p(x); }

// For an x within [0, 1], which needs neither an exponent nor a division.
ORTWELD_INLINE float log1p_of_fraction(float x) {
  const float p = polynomial(x, -0.4999993f, 0.33330476f, -0.24958247f, 0.19693746f, -0.1535085f,
                             0.10673169f, -0.057594087f, 0.020168265f,
                             -0.003310628f);  // (log(1 + x) - x) / x^2 on [0, 1]
  return mad(p * x, x, x);
}
ORTWELD_INLINE double log1p_of_fraction(double x) { return log1p(x); }

// Where n is large enough for log 2 to need a second part, the result hardly depends on it.
template <class F>
ORTWELD_INLINE F tanh(F x) {
  const F a = lesser(magnitude(x), F(10.0f));
  const F shifted = mad(a, 2.88539f, kRounder), scale = low_bits_as_exponent(shifted);
  const F r = mad(shifted - kRounder, -0.3465736f, a);
  const F p = polynomial(r, 0.99999994f, 0.66666174f, 0.3333376f, 0.13386492f,
                         0.044424046f);  // ((e^2r - 1) / 2 - r) / r^2 on [-0.174, 0.174]
  const F half = mad(scale, mad(p, r * r, r), mad(scale, 0.5f, -0.5f));  // (e^2a - 1) / 2
  return with_sign_of(moderate_quotient(half, half + 1.0f), x);
}

template <class F>
ORTWELD_INLINE F erf(F x) {
  const F a = lesser(magnitude(x), F(4.0f));
  const F near = polynomial(a * a, 0.12837917f, -0.3761263f, 0.11283618f, -0.026855126f,
                            0.005190734f, -0.00080307614f,
                            7.920368e-05f);  // erf(a) / a - 1 on [0, 1]
  const F far = polynomial(a - 1.0f, -1.8496058f, -2.6389542f, -0.84320074f, -0.041318238f,
                           0.009739287f, -0.0018128367f, 0.00022487134f,
                           -1.3354086e-05f);  // log(erfc(a)) on [1, 4]
  const F shifted = mad(far, 1.442695f, kRounder);
  const F tail = exp_mantissa(far, shifted - kRounder) * low_bits_as_exponent(shifted);
  return with_sign_of(if_less(a, 1.0f, mad(a, near, a), 1.0f - tail), x);
}
ORTWELD_INLINE double erf(double x) { return ::erf(x); }

// a * P(Z > a) for a standard normal Z and a >= 0. Through 1 - erf it would cancel to nothing.
template <class F>
ORTWELD_INLINE F weighted_normal_tail(F a) {
  a = lesser(a, F(14.6f));
  const F sum = a + 2.5f;
  const F sum_error = lesser(a, F(2.5f)) - (sum - greater(a, F(2.5f)));
#ifdef __CUDA_ARCH__
  const F inverse = __fdividef(1.0f, sum);  // its error is corrected below
#else
  const F inverse = 1.0f / sum;
#endif
  const F rough = a * inverse;
  const F q = mad(mad(-rough, sum_error, mad(-rough, sum, a)), inverse, rough);
  const F t = q - 0.5f;
  const F p = polynomial(t, -0.86738425f, 0.52795196f, 0.07390264f, -0.2622947f, -0.051538814f,
                         0.16263406f, 0.09010142f, -0.083122164f,
                         -0.087758474f);  // with its constant: P(Z > a) e^(a^2/2) (a + 2.5)
  const F square = a * a;
  return scaled_exp(mad(q, 0.70665663f, q * t * p), -0.5f * square, -0.5f * mad(a, a, -square));
}
ORTWELD_INLINE double weighted_normal_tail(double a) {
  a = lesser(a, 40.0);
  if (a < 3) {
    const double t = a * 0.7071067811865476;
    const double t_error = mad(a, -4.833646656726457e-17, mad(a, 0.7071067811865476, -t));
    return 0.5 * a * mad(-1.1283791670955126 * t_error, ::exp(-t * t), ::erfc(t));
  }
  double fraction = 0;  // Laplace's continued fraction: P(Z > a) = density / (a + fraction)
  for (int k = a < 6 ? 60 : 24; k > 0; --k) fraction = k / (a + fraction);
  const double square = a * a;
  const double ratio = mad(-0.3989422804014327, fraction / (a + fraction), 0.3989422804014327);
  return scaled_exp(ratio, -0.5 * square, -0.5 * mad(a, a, -square));
}

// a * sigmoid(-2 sqrt(2/pi) (a + 0.044715 a^3)) for a >= 0. The exponential would magnify the
// argument's rounding error, so the error is carried along.
template <class T>
ORTWELD_INLINE T weighted_logistic_tail(T a) {
  constexpr bool single = kSame<T, float>;
  const T c1 = T(1.5957691216057308), c1_error = T(single ? -4.534068e-08 : -9.96930880911092e-17);
  const T c3 = T(0.07135481627260025), c3_error = T(single ? 2.3988325e-09 : -6.175149918155e-19);
  a = lesser(a, T(single ? 11.5 : 24));
  const T square = a * a;
  const T cubic = c3 * square;
  const T cubic_error = mad(c3, square, -cubic) + mad(c3, mad(a, a, -square), c3_error * square);
  const T slope = c1 + cubic;
  const T slope_error = (lesser(c1, cubic) - (slope - greater(c1, cubic))) + cubic_error + c1_error;
  const T z = a * slope;
  const T z_error = mad(a, slope_error, mad(a, slope, -z));
  const T e = scaled_exp(T(1), -z, -z_error);
  return scaled_exp(mad(-a, moderate_quotient(e, T(1) + e), a), -z, -z_error);
}

// A value of pi / 2, and the part of it that rounding took.
inline constexpr float kRightAngle = 1.5707964f, kRightAngleError = -4.371139e-8f;

ORTWELD_INLINE float complement(float angle) { return kRightAngle - (angle - kRightAngleError); }

ORTWELD_INLINE float atan(float x) {
  const float a = magnitude(x);
  const float t = a > 1 ? 1 / a : a;
  const float p =
      polynomial(t * t, -0.33333153f, 0.19993769f, -0.14211024f, 0.10665893f, -0.075519934f,
                 0.043209426f, -0.01636652f, 0.00292036f);  // (atan(t) - t) / t^3 on [0, 1]
  const float angle = mad(t * t * p, t, t);
  return with_sign_of(a > 1 ? complement(angle) : angle, x);
}
ORTWELD_INLINE double atan(double x) { return ::atan(x); }

// asin(a) for an `a` up to 1/2, and above that acos(a), which is 2 asin(sqrt((1 - a) / 2)).
ORTWELD_INLINE float reduced_asin(float a) {
  const float square = a > 0.5f ? 0.5f - 0.5f * a : a * a;
  const float s = a > 0.5f ? 2 * sqrtf(square) : a;
  const float p = polynomial(square, 0.16666752f, 0.0749531f, 0.045469016f, 0.024185546f,
                             0.042156897f);  // (asin(s) - s) / s^3 on [0, 1/2]
  return mad(square * p, s, s);
}

ORTWELD_INLINE float asin(float x) {
  const float angle = reduced_asin(magnitude(x));
  return with_sign_of(magnitude(x) > 0.5f ? complement(angle) : angle, x);
}
ORTWELD_INLINE double asin(double x) { return ::asin(x); }

ORTWELD_INLINE float acos(float x) {
  const float angle = reduced_asin(magnitude(x));
  const float outer = x < 0 ? 2 * complement(0.5f * angle) : angle;
  return magnitude(x) > 0.5f ? outer : complement(with_sign_of(angle, x));
}
ORTWELD_INLINE double acos(double x) { return ::acos(x); }

ORTWELD_INLINE float sinh(float x) {
  const float a = magnitude(x);
  const float half = scaled_exp(0.5f, a, 0.0f);
  const float p = polynomial(a * a, 0.16666667f, 0.0083333105f, 0.00019842896f,
                             2.782213e-06f);  // (sinh(a) - a) / a^3 on [0, 1]
  return with_sign_of(a < 1 ? mad(a * a * p, a, a) : half - 0.25f / half, x);
}
ORTWELD_INLINE double sinh(double x) { return ::sinh(x); }

ORTWELD_INLINE float cosh(float x) {
  const float half = scaled_exp(0.5f, magnitude(x), 0.0f);
  return half + 0.25f / half;
}
ORTWELD_INLINE double cosh(double x) { return ::cosh(x); }

// asinh(a) or acosh(a), from `excess`, which is e to that power less 1. For a large `a` both are
// log(2a), and `excess` may have overflowed.
ORTWELD_INLINE float hyperbolic_angle(float a, float excess) {
  const bool is_large = a > 0x1p12f;
  return log1p(is_large ? a - 1 : excess) + (is_large ? 0.6931472f : 0.0f);
}

ORTWELD_INLINE float asinh(float x) {
  const float a = magnitude(x);
  return with_sign_of(hyperbolic_angle(a, a + a * a / (1 + sqrtf(mad(a, a, 1.0f)))), x);
}
ORTWELD_INLINE double asinh(double x) { return ::asinh(x); }

ORTWELD_INLINE float acosh(float x) {
  const float t = x - 1;
  const float angle = hyperbolic_angle(x, t + sqrtf(mad(t, t, 2 * t)));
  return x < 1 ? not_a_number() : angle;
}
ORTWELD_INLINE double acosh(double x) { return ::acosh(x); }

ORTWELD_INLINE float atanh(float x) {
  const float a = magnitude(x);
  return with_sign_of(0.5f * log1p(2 * a / (1 - a)), x);
}
ORTWELD_INLINE double atanh(double x) { return ::atanh(x); }

// x (1 - shortfall) e^z for a z below 0, and else x (1 - shortfall). A gate that is close to e^z or
// to 1 is computed in this form, in which the error of the small shortfall hardly counts.
template <class T>
class Gate {
 public:
  ORTWELD_INLINE explicit Gate(T z)
      : is_low_(z < 0),
        scale_(magnitude(z) > 64 ? T(1.603810890548638e-28) : T(1)),
        power_(exp(magnitude(z) > 64 ? 64 - magnitude(z) : -magnitude(z))) {}

  // e^-|z|
  ORTWELD_INLINE T decay() const { return power_ * scale_; }

  ORTWELD_INLINE T apply(T x, T shortfall) const {
    const T limit = is_low_ ? power_ : T(1);
    return x * mad(-shortfall, limit, limit) * (is_low_ ? scale_ : T(1));
  }

 private:
  bool is_low_;
  T scale_;  // e^-64 or 1. It is applied last, so that no bits are lost to a subnormal e^z.
  T power_;
};

// x sigmoid(alpha x). The exponential would magnify the product's rounding error, so the error is
// carried along.
template <class T>
ORTWELD_INLINE T swish(T x, T alpha) {
  const T z = alpha * x;
  const T z_error = (z < 0) & (z > -1000) ? mad(alpha, x, -z) : T(0);
  const Gate<T> gate(z);
  return gate.apply(x, moderate_quotient(gate.decay(), 1 + gate.decay()) - z_error);
}

// x tanh(softplus(x)), in which the tanh is n / (n + 2) for n = e^x (e^x + 2).
template <class T>
ORTWELD_INLINE T mish(T x) {
  const Gate<T> gate(x);
  const T e = gate.decay();
  const T sum = mad(e, e, e);
  const T divisor = x < 0 ? sum + (e + 2) : mad(T(2), sum, T(1));
  return gate.apply(x, moderate_quotient(x < 0 ? sum : 2 * e * e, divisor));
}

#ifdef __CUDACC__

ORTWELD_INLINE float sin(float x) { return sinf(x); }
ORTWELD_INLINE float cos(float x) { return cosf(x); }
ORTWELD_INLINE float tan(float x) { return tanf(x); }
ORTWELD_INLINE float pow(float x, float y) { return powf(x, y); }

#else

// Beyond this, sin, cos and tan below lose accuracy, and callers must use shifted_sin_of_huge.
inline constexpr float kMaxFastAngle = 0x1p20f;

// sin(x - phase * pi), in float64.
ORTWELD_INLINE float shifted_sin(double x, double phase) {
  const double rounder = 0x1.8p52;
  const double shifted = (x * 0.3183098861837907 - phase) + rounder;
  const double n = (shifted - rounder) + phase;
  const double r = (x - n * 0x1.921fb544p1) - n * 0x1.0b4611a626331p-33;
  const double y = r * polynomial(r * r, 1.0, -1.0 / 6, 1.0 / 120, -1.0 / 5040, 1.0 / 362880,
                                  -1.0 / 39916800, 1.0 / 6227020800);
  return float(bit_cast<double>(bit_cast<uint64_t>(y) ^ bit_cast<uint64_t>(shifted) << 63));
}
ORTWELD_INLINE float sin(float x) { return shifted_sin(x, 0.0); }
ORTWELD_INLINE float cos(float x) { return shifted_sin(x, -0.5); }
ORTWELD_INLINE float tan(float x) { return sin(x) / cos(x); }

// shifted_sin for any float32. The angle is counted in half turns, with 1 / pi in pieces so short
// that their products with x are exact, and so whole turns drop out of each without error.
ORTWELD_INLINE float shifted_sin_of_huge(double x, double phase) {
  constexpr double kPieces[] = {0x1.45f3068p-2,        0x1.7272208p-28, 0x1.4a7f09p-55,
                                0x1.abe8fa8p-80,       0x1.a6ee06p-108, 0x1.b62959p-133,
                                0x1.278872083fca3p-158};
  double whole = 0;
  double fraction = -phase;
#pragma GCC unroll 7
  for (double piece : kPieces) {
    const double turns = x * (0.5 * piece);
    const double sum = fraction + 2 * (turns - rint(turns));
    whole += rint(sum);
    fraction = sum - rint(sum);
  }
  const double r = fraction * 3.141592653589793;
  const double y = r * polynomial(r * r, 1.0, -1.0 / 6, 1.0 / 120, -1.0 / 5040, 1.0 / 362880,
                                  -1.0 / 39916800, 1.0 / 6227020800, -1.0 / 1307674368000,
                                  1.0 / 355687428096000, -1.0 / 121645100408832000);
  return float(
      bit_cast<double>(bit_cast<uint64_t>(y) ^ bit_cast<uint64_t>(whole + 0x1.8p52) << 63));
}

// A value, and the part of it that rounding took.
struct Precise {
  float value, error;
};

// y (log x - bias log 2) for a normal, positive x. An exponential magnifies its error, so that is
// carried along: log x = n log 2 + 2 atanh(s), where s = (m - 1) / (m + 1) for the mantissa m.
ORTWELD_INLINE Precise times_log_of_normal(float y, float x, float bias) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  const int32_t exponent = int32_t(bits - 0x3f3504f3) >> 23;
  const float f = bit_cast<float>(bits - (uint32_t(exponent) << 23)) - 1.0f;
  const float n = float(exponent) - bias;
  const float inverse = 1.0f / (f + 2.0f), s = f * inverse, square = s * s;
  const float s_error = mad(-s, f, mad(-2.0f, s, f)) * inverse;
  const float series = polynomial(square, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9, 2.0f / 11);
  const float head = n * 0x1.62e4p-1f, sum = mad(2.0f, s, head);
  const float small = mad(n, 1.4286068e-6f, mad(2.0f, s, head - sum));
  const float rest = mad(square, mad(s, series, 2.0f * s_error), mad(2.0f, s_error, small));
  const float log = sum + rest, z = y * log;
  return {z, mad(y, (sum - log) + rest, mad(y, log, -z))};
}

// Below this magnitude, e^z is a normal number.
inline constexpr float kMaxPlainExponent = 87.0f;

ORTWELD_INLINE float plain_exp(Precise z) {
  const Exponential e = split_exp(z.value, z.error);
  return (e.fraction + 1.0f) * power_of_two(e.exponent);
}

ORTWELD_INLINE float pow_of_magnitude(float x, float y) {
  const float a = magnitude(x);
  const bool subnormal = a < 0x1p-126f;
  const Precise z = times_log_of_normal(y, subnormal ? a * 0x1p23f : a, subnormal ? 23.0f : 0.0f);
  const float value = (a > 0) & (a < infinity()) ? z.value : y * (a == 0 ? -infinity() : a);
  return scaled_exp(1.0f, value, magnitude(value) < 120.0f ? z.error : 0.0f);
}

ORTWELD_INLINE float pow(float x, float y) {
  const bool integer = rintf(y) == y;
  const bool odd = integer & (rintf(0.5f * y) != 0.5f * y);
  float result = pow_of_magnitude(x, y);
  result = odd ? copysignf(result, x) : result;
  result = (x < 0) & (x > -infinity()) & !integer ? not_a_number() : result;
  return (x == 1) | (y == 0) | ((x == -1) & (magnitude(y) == infinity())) ? 1.0f : result;
}

#endif

ORTWELD_INLINE double sin(double x) { return ::sin(x); }
ORTWELD_INLINE double cos(double x) { return ::cos(x); }
ORTWELD_INLINE double tan(double x) { return ::tan(x); }
ORTWELD_INLINE double pow(double x, double y) { return ::pow(x, y); }

}  // namespace ortweld::elementary

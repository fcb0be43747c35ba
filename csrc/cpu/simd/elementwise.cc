// One loop per instruction and type, written for the compiler to vectorize.
#include "cpu/simd/vectors.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

template <class Out, class In, int kArity, class Function>
void map(void* out, const void* a, const void* b, const void* c, int n) {
  Out* __restrict result = static_cast<Out*>(out);
  const In *x = static_cast<const In*>(a), *y = static_cast<const In*>(b),
           *z = static_cast<const In*>(c);
#pragma GCC unroll 2
  for (int i = 0; i < n; ++i) {
    if constexpr (kArity == 1) result[i] = Function{}(x[i]);
    if constexpr (kArity == 2) result[i] = Function{}(x[i], y[i]);
    if constexpr (kArity == 3) result[i] = Function{}(x[i], y[i], z[i]);
  }
}

template <class Function>
void map_floats(void* out, const void* a, const void*, const void*, int n) {
  float* result = static_cast<float*>(out);
  const float* x = static_cast<const float*>(a);
#ifdef __AVX2__
  constexpr int kStep = 4 * kLanes;
  for (; n >= kStep; n -= kStep, x += kStep, result += kStep)
    Function{}(Floats<4>::load(x)).store(result);
#endif
  map<float, float, 1, Function>(result, x, nullptr, nullptr, n);
}

#define X(name, ...)                               \
  struct name##_function {                         \
    template <class... T>                          \
    ORTWELD_INLINE auto operator()(T... x) const { \
      return op::name(x...);                       \
    }                                              \
  };
ORTWELD_OPCODES(X)
#undef X

#ifdef __AVX2__
template <>
ORTWELD_INLINE auto gelu_function::operator()(Floats<4> x) const {
  return gelu(x);
}
template <>
ORTWELD_INLINE auto exp_function::operator()(Floats<4> x) const {
  return exponential(x);
}
#endif

template <Opcode kOpcode>
ORTWELD_INLINE float of_huge_angle(float x) {
  const float sine = elementary::shifted_sin_of_huge(x, 0.0);
  const float cosine = elementary::shifted_sin_of_huge(x, -0.5);
  return kOpcode == Opcode::sin ? sine : kOpcode == Opcode::cos ? cosine : sine / cosine;
}

// sin, cos or tan. A block that has huge angles takes a second, slower loop for those.
template <Opcode kOpcode, class Function>
void periodic(void* out, const void* a, const void*, const void*, int n) {
  map<float, float, 1, Function>(out, a, nullptr, nullptr, n);
  float* __restrict result = static_cast<float*>(out);
  const float* angles = static_cast<const float*>(a);
  const auto is_huge = [&](int i) { return fabsf(angles[i]) > elementary::kMaxFastAngle; };
  int huge = 0;
  for (int i = 0; i < n; ++i) huge |= is_huge(i);
  if (!huge) return;
  for (int i = 0; i < n; ++i)
    result[i] = blend(is_huge(i), of_huge_angle<kOpcode>(angles[i]), result[i]);
}

// Most blocks have none of pow's special cases. Two short loops then give the same bits faster.
void power_of_block(float* __restrict result, const float* x, const float* y, int n) {
  using namespace elementary;
  float errors[kBlock];
  int special = 0;
  for (int i = 0; i < n; ++i) special |= !((x[i] >= 0x1p-126f) & (x[i] < infinity()));
  if (!special) {
    for (int i = 0; i < n; ++i) {
      const Precise z = times_log_of_normal(y[i], x[i], 0.0f);
      result[i] = z.value;
      errors[i] = z.error;
      special |= !(magnitude(z.value) < kMaxPlainExponent);
    }
  }
  if (special) return map<float, float, 2, pow_function>(result, x, y, nullptr, n);
  for (int i = 0; i < n; ++i) result[i] = plain_exp({result[i], errors[i]});
}

void power(void* out, const void* a, const void* b, const void*, int n) {
  for (int i = 0; i < n; i += kBlock) {
    power_of_block(static_cast<float*>(out) + i, static_cast<const float*>(a) + i,
                   static_cast<const float*>(b) + i, lesser(kBlock, n - i));
  }
}

// In float64, a quotient below 2^28 has the right whole part, and its product with b is exact.
void remainder(void* out, const void* a, const void* b, const void*, int n) {
  const float *x = static_cast<const float*>(a), *y = static_cast<const float*>(b);
  float* __restrict result = static_cast<float*>(out);
  const auto is_plain = [&](int i) {
    return (fabsf(x[i]) < 0x1p27f * fabsf(y[i])) & (fabsf(y[i]) < elementary::infinity());
  };
  int special = 0;
  for (int i = 0; i < n; ++i) special |= !is_plain(i);
  if (special) {
    for (int i = 0; i < n; ++i) result[i] = fmodf(x[i], y[i]);
    return;
  }
  for (int i = 0; i < n; ++i) {
    const double dividend = x[i], divisor = y[i];
    result[i] = copysignf(float(dividend - int32_t(dividend / divisor) * divisor), x[i]);
  }
}

constexpr bool is_periodic(Opcode opcode) {
  return opcode == Opcode::sin || opcode == Opcode::cos || opcode == Opcode::tan;
}

constexpr bool takes_vectors(Opcode opcode) {
  using enum Opcode;
  return opcode == exp || opcode == sigmoid || opcode == tanh || opcode == erf || opcode == gelu;
}

template <Opcode kOpcode, class Function>
BlockLoop typed_loop(DType type) {
  return visit_type(type, [](auto tag) -> BlockLoop {
    using T = decltype(tag);
    constexpr OpcodeInfo info = info_of(kOpcode);
    if constexpr ((info.types & kTypeSetOf<T>) == 0) {
      return nullptr;
    } else if constexpr (is_periodic(kOpcode) && kSame<T, float>) {
      return periodic<kOpcode, Function>;
    } else if constexpr (kOpcode == Opcode::pow && kSame<T, float>) {
      return power;
    } else if constexpr (kOpcode == Opcode::fmod && kSame<T, float>) {
      return remainder;
    } else if constexpr (takes_vectors(kOpcode) && kSame<T, float>) {
      return map_floats<Function>;
    } else {
      return map<std::conditional_t<info.gives_bool, Bool, T>, T, info.arity, Function>;
    }
  });
}

BlockLoop apply(Opcode opcode, DType type) {
  switch (opcode) {
#define X(name, ...) \
  case Opcode::name: \
    return typed_loop<Opcode::name, name##_function>(type);
    ORTWELD_OPCODES(X)
#undef X
  }
  return nullptr;
}

#ifdef __F16C__
// The compiler does not find these instructions by itself.
template <class To, class From>
void convert_half(void* out, const void* a, const void*, const void*, int n) {
  const auto convert_eight = [](To* to, const From* from) {
    __m128i halves;
    if constexpr (kSame<From, float>) {
      halves = _mm256_cvtps_ph(_mm256_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT);
    } else {
      memcpy(&halves, from, sizeof(halves));
    }
    if constexpr (kSame<To, float>) {
      _mm256_storeu_ps(to, _mm256_cvtph_ps(halves));
    } else {
      memcpy(to, &halves, sizeof(halves));
    }
  };
  To* to = static_cast<To*>(out);
  const From* from = static_cast<const From*>(a);
  for (; n >= 8; n -= 8, to += 8, from += 8) convert_eight(to, from);
  if (n == 0) return;
  From rest[8] = {};
  To converted[8];
  memcpy(rest, from, n * sizeof(From));
  convert_eight(converted, rest);
  memcpy(to, converted, n * sizeof(To));
}
#endif

template <class To, bool kSaturate>
struct Cast {
  template <class From>
  ORTWELD_INLINE Wide<To> operator()(From x) const {
    // By way of 16 bits, the compiler would pack the lanes and unpack them again.
    if constexpr (kSame<To, BFloat16>)
      return bit_cast<float>(BFloat16::rounded_bits(float(x)) & 0xffff0000);
    return op::cast<To, kSaturate>(x);
  }
};

BlockLoop cast(DType from, DType to, bool saturate) {
#ifdef __F16C__
  if (from == DType::f32 && to == DType::f16) return convert_half<float, float>;
#endif
  return visit_type(from, [&](auto from_tag) {
    return visit_type(to, [&](auto to_tag) -> BlockLoop {
      using From = Wide<decltype(from_tag)>;
      using To = decltype(to_tag);
      if constexpr (kNarrow<To> && sizeof(To) == 1) {
        if (saturate) return map<float, From, 1, Cast<To, true>>;
      }
      return map<Wide<To>, From, 1, Cast<To, false>>;
    });
  });
}

// These move bits, not structs, which the vectorizer handles better.
template <class T>
struct Widen {
  ORTWELD_INLINE float operator()(BitsOf<T> bits) const { return T{bits}.widen(); }
};
template <class T>
struct Narrow {
  ORTWELD_INLINE BitsOf<T> operator()(float x) const {
    // Values of a narrow type are already rounded.
    if constexpr (kSame<T, BFloat16>) return uint16_t(bit_cast<uint32_t>(x) >> 16);
    return T::narrow(x).bits;
  }
};

template <bool kWiden>
BlockLoop convert(DType type) {
#ifdef __F16C__
  if (type == DType::f16)
    return kWiden ? convert_half<float, uint16_t> : convert_half<uint16_t, float>;
#endif
  return visit_type(type, [](auto tag) -> BlockLoop {
    using T = decltype(tag);
    if constexpr (kNarrow<T>) {
      return kWiden ? map<float, BitsOf<T>, 1, Widen<T>> : map<BitsOf<T>, float, 1, Narrow<T>>;
    }
    return nullptr;
  });
}

template <class T>
void select_loop(void* out, const void* a, const void* b, const void* c, int n) {
  T* __restrict result = static_cast<T*>(out);
  const Bool* condition = static_cast<const Bool*>(a);
  const T *if_true = static_cast<const T*>(b), *if_false = static_cast<const T*>(c);
  for (int i = 0; i < n; ++i) result[i] = blend(condition[i] != 0, if_true[i], if_false[i]);
}

BlockLoop select(DType type) {
  return visit_bits(type, [](auto tag) -> BlockLoop { return select_loop<decltype(tag)>; });
}

// The lane count is part of the order of summation, so it is the same for every instruction set.
template <Fold kFold, class T>
ORTWELD_INLINE void reduce_in_lanes(void* total, const T* x, int n) {
  using F = Folder<kFold, T>;
  constexpr int kLanes = 32;
  T lanes[kLanes];
  for (T& lane : lanes) lane = F::identity();
  int i = 0;
  // With each lane's last NaN kept apart, no step waits long for the one before.
  T nans[kLanes] = {};
  for (; i + kLanes <= n; i += kLanes) {
#pragma omp simd
    for (int k = 0; k < kLanes; ++k) {
      const T value = x[i + k];
      if constexpr (kFold == Fold::sum) lanes[k] = op::add(lanes[k], value);
      if constexpr (kFold == Fold::max) lanes[k] = ortweld::greater(lanes[k], value);
      if constexpr (kFold == Fold::min) lanes[k] = ortweld::lesser(lanes[k], value);
      if constexpr (kFold != Fold::sum) nans[k] = value != value ? value : nans[k];
    }
  }
  for (int k = 0; k < kLanes; ++k) lanes[k] = nans[k] != nans[k] ? nans[k] : lanes[k];
  for (int k = 0; i + k < n; ++k) lanes[k] = F::combine(lanes[k], x[i + k]);
  typename F::Total wide[8];
  for (int k = 0; k < 8; ++k) {
    wide[k] = lanes[k];
    for (int j = 8; j < kLanes; j += 8)
      wide[k] = F::combine(wide[k], decltype(+wide[k])(lanes[k + j]));
  }
  for (int half = 4; half > 0; half /= 2) {
    for (int k = 0; k < half; ++k) wide[k] = F::combine(wide[k], wide[k + half]);
  }
  auto& result = *static_cast<typename F::Total*>(total);
  result = F::combine(result, wide[0]);
}

// A sum goes into the wider total block by block, which bounds its error.
template <Fold kFold, class T>
void reduce_loop(void* total, const void* values, int n) {
  const int step = kFold == Fold::sum ? kBlock : n;
  for (int i = 0; i < n; i += step)
    reduce_in_lanes<kFold>(total, static_cast<const T*>(values) + i, lesser(step, n - i));
}

ReduceLoop fold(Fold kind, DType type) {
  return visit_type(type, [&](auto tag) -> ReduceLoop {
    using T = Wide<decltype(tag)>;
    return kind == Fold::max   ? reduce_loop<Fold::max, T>
           : kind == Fold::min ? reduce_loop<Fold::min, T>
                               : reduce_loop<Fold::sum, T>;
  });
}

#ifdef __AVX512F__
template <bool kPacks>
void masked_move(char* to, const char* from, const char* flags, bool wanted, int n) {
  for (int i = 0, moved = 0; i < n; i += 16) {
    const __mmask16 present = __mmask16((1u << lesser(n - i, 16)) - 1);
    const __m128i bytes = _mm_maskz_loadu_epi8(present, flags + i);
    const __mmask16 trues = _mm_test_epi8_mask(bytes, bytes);
    const __mmask16 members = wanted ? trues : __mmask16(present ^ trues);
    const int count = __builtin_popcount(members);
    const __mmask16 run = __mmask16((1u << count) - 1);
    if constexpr (kPacks) {
      const __m512i values = _mm512_maskz_loadu_epi32(present, from + 4 * i);
      _mm512_mask_storeu_epi32(to + 4 * moved, run, _mm512_maskz_compress_epi32(members, values));
    } else {
      const __m512i values = _mm512_maskz_loadu_epi32(run, from + 4 * moved);
      _mm512_mask_storeu_epi32(to + 4 * i, members, _mm512_maskz_expand_epi32(members, values));
    }
    moved += count;
  }
}
constexpr MaskedMove kCompress = masked_move<true>, kExpand = masked_move<false>;
#else
constexpr MaskedMove kCompress = nullptr, kExpand = nullptr;
#endif

}  // namespace

extern const ElementwiseLoops kElementwise{apply,  cast, convert<true>, convert<false>,
                                           select, fold, kCompress,     kExpand};

}  // namespace ortweld::cpu::ORTWELD_ISA

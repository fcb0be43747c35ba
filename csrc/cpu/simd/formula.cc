// Takes a formula's steps on several vectors at a time, which makes light of choosing each step.
#include "cpu/simd/vectors.h"

namespace ortweld::cpu::ORTWELD_ISA {

#ifdef __AVX2__

namespace {

// The formula's registers take three quarters of the processor's.
constexpr int kMostVectors = kRegisterBytes / 8, kTailVectors = kMostVectors / 4;
using Unaligned = VectorOf<float, kLanes>::Type;
using Action = Formula::Action;

ORTWELD_INLINE Vector square_root(Vector x) {
#ifdef __AVX512F__
  return _mm512_maskz_sqrt_ps(0xffff, x);  // GCC 12 warns of the form without a mask
#else
  return _mm256_sqrt_ps(x);
#endif
}

ORTWELD_INLINE Floats<1> alone(Vector x) {
  return Floats<1>::of([=](int) { return x; });
}

#ifdef __AVX512F__
using Mask = __mmask16;
#define ORTWELD_COMPARE(x, a, relation) _mm512_cmp_ps_mask(x, a, relation)
ORTWELD_INLINE Vector pick(Mask mask, Vector yes, Vector no) {
  return _mm512_mask_blend_ps(mask, no, yes);
}
#else
using Mask = Vector;
#define ORTWELD_COMPARE(x, a, relation) _mm256_cmp_ps(x, a, relation)
ORTWELD_INLINE Vector pick(Mask mask, Vector yes, Vector no) {
  return _mm256_blendv_ps(no, yes, mask);
}
#endif

// The processor's own minimum and maximum pass over a NaN in one of their operands.
ORTWELD_INLINE Vector unless_nan(Vector a, Vector result) {
  return pick(ORTWELD_COMPARE(a, a, _CMP_UNORD_Q), a, result);
}

ORTWELD_INLINE LaneNumbers picks_of(const Shuffle::Window& window) {
  const auto* bytes = reinterpret_cast<const __m128i*>(window.picks);
#ifdef __AVX512F__
  return LaneNumbers(_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(bytes)));
#else
  return LaneNumbers(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes)));
#endif
}

ORTWELD_INLINE Vector pick_from(const float* window, LaneNumbers picks) {
  const Unaligned* halves = reinterpret_cast<const Unaligned*>(window);
#ifdef __AVX512F__
  return _mm512_permutex2var_ps(halves[0], __m512i(picks), halves[1]);
#else
  return pick(Mask(picks << 28), permute(halves[1], picks), permute(halves[0], picks));
#endif
}

template <Shuffle::Form kForm>
ORTWELD_INLINE Vector read(const float* operand, const Shuffle::Window& window) {
  const float* from = operand + window.from;
  if constexpr (kForm == Shuffle::Form::splat) return splat(*from);
  if constexpr (kForm == Shuffle::Form::copy) return *reinterpret_cast<const Unaligned*>(from);
  return pick_from(from, picks_of(window));
}

template <Shuffle::Form kForm>
void shuffle_as(const Shuffle& shuffle, const float* operand, float* out, int n) {
  const Shuffle::Window* window = shuffle.windows.data();
  for (int to = 0; to < n; to += kLanes, ++window)
    *reinterpret_cast<Unaligned*>(out + to) = read<kForm>(operand, *window);
}

// Each window sweeps the tile, with its picks in a register.
void merge_windows(const Shuffle& shuffle, const Operands& operands, float* out, int n) {
  // The processor does not foresee a stream that is read in several sweeps.
  constexpr int kAhead = 4096;
  const int64_t period = shuffle.period;
  for (const Shuffle::Window& window : shuffle.windows) {
    const LaneNumbers picks = picks_of(window);
    const int64_t advance = window.advance;
    const float* from = reinterpret_cast<const float*>(operands[window.operand]) + window.from;
    for (int64_t to = window.to; to < n; to += period, from += advance) {
      __builtin_prefetch(from + kAhead, 0, 2);
      Unaligned& vector = *reinterpret_cast<Unaligned*>(out + to);
      vector = picks < 0 ? vector : pick_from(from, picks);
    }
  }
}

void shuffle(const Shuffle& shuffle, const Operands& operands, char* to, int n) {
  using enum Shuffle::Form;
  const float* operand = reinterpret_cast<const float*>(operands[0]);
  float* out = reinterpret_cast<float*>(to);
  if (shuffle.form == copy) return shuffle_as<copy>(shuffle, operand, out, n);
  if (shuffle.form == splat) return shuffle_as<splat>(shuffle, operand, out, n);
  if (shuffle.form == permute) return shuffle_as<permute>(shuffle, operand, out, n);
  merge_windows(shuffle, operands, out, n);
}

// An input or the result moves on with each chunk. A scalar or a value in between has the mask 0,
// and so stays in its place.
struct Slot {
  float* data;
  int64_t mask;
  const Shuffle::Window* windows;  // for a strided input
};

// `x` is a vector of the register, and `a` the operand's.
#define ORTWELD_CASE(action, target, operand, value, ...)                                \
  case Formula::code_of(Action::action, target, operand): {                              \
    [[maybe_unused]] Unaligned* const slot = place();                                    \
    [[maybe_unused]] const Vector scalar =                                               \
        operand == Formula::kScalar ? splat(*reinterpret_cast<float*>(slot)) : Vector{}; \
    _Pragma("GCC unroll 8") for (int k = 0; k < kVectors; ++k) {                         \
      Vector& x = registers[target][k];                                                  \
      [[maybe_unused]] const Vector a = value;                                           \
      __VA_ARGS__;                                                                       \
    }                                                                                    \
    break;                                                                               \
  }
#define ORTWELD_CASES(action, target, ...)                           \
  ORTWELD_CASE(action, target, 0, registers[0][k], __VA_ARGS__)      \
  ORTWELD_CASE(action, target, 1, registers[1][k], __VA_ARGS__)      \
  ORTWELD_CASE(action, target, 2, registers[2][k], __VA_ARGS__)      \
  ORTWELD_CASE(action, target, Formula::kSlot, slot[k], __VA_ARGS__) \
  ORTWELD_CASE(action, target, Formula::kScalar, scalar, __VA_ARGS__)
#define ORTWELD_STEP(action, ...)       \
  ORTWELD_CASES(action, 0, __VA_ARGS__) \
  ORTWELD_CASES(action, 1, __VA_ARGS__) \
  ORTWELD_CASES(action, 2, __VA_ARGS__)
#define ORTWELD_STRIDED_CASE(form, target)                                     \
  case Formula::code_of(Shuffle::Form::form, target): {                        \
    const Slot& slot = slots[step->slot];                                      \
    const Shuffle::Window* windows = slot.windows + uint64_t(done) / kLanes;   \
    _Pragma("GCC unroll 8") for (int k = 0; k < kVectors; ++k) {               \
      registers[target][k] = read<Shuffle::Form::form>(slot.data, windows[k]); \
    }                                                                          \
    break;                                                                     \
  }
#define ORTWELD_STRIDED_STEP(form) \
  ORTWELD_STRIDED_CASE(form, 0)    \
  ORTWELD_STRIDED_CASE(form, 1)    \
  ORTWELD_STRIDED_CASE(form, 2)

// The tensors that the code goes through. The processor's own prefetch stops whenever another step
// runs, so it serves only a long run.
struct Streams {
  static constexpr int kAhead = 1024;  // elements

  const float* data[Formula::kMaxSlots + 1];
  int count = 0;
};

// For as many chunks of kVectors as fit between `done` and n. It gives where they end.
template <int kVectors, bool kHasFunctions>
[[gnu::noinline]] int64_t take_steps(const Formula& formula, const Slot* slots,
                                     const Streams& streams, int64_t done, int64_t n) {
  constexpr int kChunk = kVectors * kLanes;
  const Formula::Step* const first = formula.steps.data();
  const Formula::Step* const last = first + formula.steps.size();
  Vector registers[Formula::kRegisters][kVectors] = {};
  volatile Mask masks[kVectors];  // in memory, so that they crowd no register out
  for (; done + kChunk <= n; done += kChunk) {
    for (int k = 0; k < streams.count; ++k) {
      for (int j = 0; j < kChunk; j += kCacheLine / sizeof(float))
        __builtin_prefetch(streams.data[k] + done + Streams::kAhead + j);
    }
    for (const Formula::Step* step = first; step != last; ++step) {
      const auto place = [=] {
        const Slot& slot = slots[step->slot];
        return reinterpret_cast<Unaligned*>(slot.data + (done & slot.mask));
      };
      switch (step->code) {
        ORTWELD_CASE(store, 0, Formula::kSlot, x, slot[k] = x)
        ORTWELD_CASE(store, 1, Formula::kSlot, x, slot[k] = x)
        ORTWELD_CASE(store, 2, Formula::kSlot, x, slot[k] = x)
        ORTWELD_STRIDED_STEP(copy)
        ORTWELD_STRIDED_STEP(splat)
        ORTWELD_STRIDED_STEP(permute)
        ORTWELD_STEP(load, x = a)
        ORTWELD_STEP(add, x += a)
        ORTWELD_STEP(sub, x -= a)
        ORTWELD_STEP(sub_from, x = a - x)
        ORTWELD_STEP(mul, x *= a)
        ORTWELD_STEP(div, x /= a)
        ORTWELD_STEP(div_into, x = a / x)
        ORTWELD_STEP(max, x = unless_nan(a, greater(alone(x), alone(a))[0]))
        ORTWELD_STEP(min, x = unless_nan(a, lesser(alone(x), alone(a))[0]))
        ORTWELD_STEP(leaky_relu, x = x < 0.0f ? x * a : x)
        ORTWELD_STEP(neg, x = -a)
        ORTWELD_STEP(abs, x = Vector(VectorBits(a) & 0x7fffffff))
        ORTWELD_STEP(reciprocal, x = 1.0f / a)
        ORTWELD_STEP(sqrt, x = square_root(a))
        ORTWELD_STEP(relu, x = a < 0.0f ? Vector{} : a)
        ORTWELD_STEP(exp, if constexpr (kHasFunctions) x = exponential(alone(a))[0])
        ORTWELD_STEP(sigmoid, if constexpr (kHasFunctions) x = elementary::sigmoid(alone(a))[0])
        ORTWELD_STEP(lt, masks[k] = ORTWELD_COMPARE(x, a, _CMP_LT_OQ))
        ORTWELD_STEP(le, masks[k] = ORTWELD_COMPARE(x, a, _CMP_LE_OQ))
        ORTWELD_STEP(gt, masks[k] = ORTWELD_COMPARE(x, a, _CMP_GT_OQ))
        ORTWELD_STEP(ge, masks[k] = ORTWELD_COMPARE(x, a, _CMP_GE_OQ))
        ORTWELD_STEP(keep, x = pick(masks[k], x, a))
        ORTWELD_STEP(replace, x = pick(masks[k], a, x))
        default:
          __builtin_unreachable();
      }
    }
  }
  return done;
}

template <bool kHasFunctions>
void run_as(const Formula& formula, const Operands& operands, char* to, int n) {
  constexpr int kChunk = kMostVectors * kLanes, kTail = kTailVectors * kLanes;
  alignas(64) float spare[Formula::kMaxSlots + 1][kChunk];
  Slot slots[Formula::kMaxSlots + 1];
  float* out = reinterpret_cast<float*>(to);
  const int result = int(formula.inputs.size());
  for (int k = 0; k < result; ++k) {
    const auto& [is_scalar, shuffle] = formula.inputs[k];
    float* data = reinterpret_cast<float*>(const_cast<char*>(operands[k]));
    const int64_t mask = is_scalar || shuffle ? 0 : operands.masks[operands.ids[k]];
    slots[k] = {data, mask, shuffle ? shuffle->windows.data() : nullptr};
  }
  slots[result] = {out, Operands::kWholeTile, nullptr};
  for (int k = result + 1; k < formula.slots; ++k) slots[k] = {spare[k], 0, nullptr};
  Streams streams;
  const bool is_short = n <= 4 * Streams::kAhead;
  for (int k = 0; is_short && k <= result; ++k) {
    const uintptr_t offset = uintptr_t(slots[k].data) - uintptr_t(operands.workspace);
    if (slots[k].mask != 0 && offset >= operands.workspace_bytes)
      streams.data[streams.count++] = slots[k].data;
  }
  int64_t done = 0;
  if (n >= kChunk) done = take_steps<kMostVectors, kHasFunctions>(formula, slots, streams, done, n);
  if (n - done >= kTail)
    done = take_steps<kTailVectors, kLanes == 16>(formula, slots, streams, done, n);
  const int rest = int(n - done);
  if (rest == 0) return;
  // An input may end where its elements do, so the last of them are copied to whole vectors.
  for (int k = 0; k < result; ++k) {
    if (slots[k].mask == 0) continue;
    const float* last = slots[k].data + (done & slots[k].mask);
    for (int j = 0; j < kTail; j += kLanes)
      store(spare[k] + j, j < rest ? load_first(last + j, rest - j) : Vector{});
    slots[k] = {spare[k], 0, nullptr};
  }
  slots[result] = {spare[result], 0, nullptr};
  streams.count = 0;
  take_steps<kTailVectors, kLanes == 16>(formula, slots, streams, done, done + kTail);
  in_pieces<16, 2>(rest,
                   [&]<int kLength>(int k) { copy<kLength>(out + done + k, spare[result] + k); });
}

// The functions' constants slow the other steps down, so code that has none runs without them.
void run(const Formula& formula, const Operands& operands, char* to, int n) {
  if (formula.has_functions) return run_as<kLanes == 16>(formula, operands, to, n);
  run_as<false>(formula, operands, to, n);
}

}  // namespace

extern const FormulaLoops kFormulas{kLanes, run, shuffle};

#else

extern const FormulaLoops kFormulas{};

#endif

}  // namespace ortweld::cpu::ORTWELD_ISA

// Takes a formula's steps on several vectors at a time, which makes light of choosing each step.
#include "cpu/simd/packing.h"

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

ORTWELD_INLINE Vector at_least(Vector x, Vector a) { return greater(alone(x), alone(a))[0]; }
ORTWELD_INLINE Vector at_most(Vector x, Vector a) { return lesser(alone(x), alone(a))[0]; }

// The bits of round_to_bf16. A NaN is made quiet, where rounding might carry it to infinity.
ORTWELD_INLINE Vector rounded(Vector x) {
#ifdef __AVX512F__
  const __m512i quiet_if_nan = _mm512_set1_epi32(0x22);
  const Vector kept = _mm512_fixupimm_ps(Vector(rounded_bits(x)), x, quiet_if_nan, 0);
#else
  const Vector quiet = Vector(Words(x) | 0x400000);
  const Vector kept = pick(ORTWELD_COMPARE(x, x, _CMP_UNORD_Q), quiet, Vector(rounded_bits(x)));
#endif
  return Vector(Words(kept) & 0xffff0000);
}

ORTWELD_INLINE void store_upper_halves(BFloat16* to, Vector x) {
  const Halves halves = upper_halves(Words(x), Words(x));
  memcpy(to, &halves, sizeof(halves) / 2);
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

  ORTWELD_INLINE float* at(int64_t done) const { return data + (done & mask); }
  ORTWELD_INLINE BFloat16* narrow_at(int64_t done) const {
    return reinterpret_cast<BFloat16*>(data) + (done & mask);
  }
};

// Vector k of a strided input's chunk.
template <Shuffle::Form kForm>
ORTWELD_INLINE Vector read(const Slot& slot, int64_t done, int k) {
  const Shuffle::Window* windows = slot.windows + uint64_t(done) / kLanes;
  return read<kForm>(slot.data, windows[k]);
}

// Each kind of step: X(action, target, operand, what it does). `x` is a vector of the target, and
// `a` the operand's.
// clang-format off
#define ORTWELD_TARGETS(X, action, operand, ...) \
  X(action, 0, operand, __VA_ARGS__)             \
  X(action, 1, operand, __VA_ARGS__)             \
  X(action, 2, operand, __VA_ARGS__)
#define ORTWELD_FORMS(X, action, ...)              \
  ORTWELD_TARGETS(X, action, 0, __VA_ARGS__)       \
  ORTWELD_TARGETS(X, action, 1, __VA_ARGS__)       \
  ORTWELD_TARGETS(X, action, 2, __VA_ARGS__)       \
  ORTWELD_TARGETS(X, action, kSlot, __VA_ARGS__)   \
  ORTWELD_TARGETS(X, action, kScalar, __VA_ARGS__)
#define ORTWELD_STEPS(X)                                                                       \
  ORTWELD_TARGETS(X, load_strided, kCopy, x = read<Shuffle::Form::copy>(slot, done, k))        \
  ORTWELD_TARGETS(X, load_strided, kSplat, x = read<Shuffle::Form::splat>(slot, done, k))      \
  ORTWELD_TARGETS(X, load_strided, kPermute, x = read<Shuffle::Form::permute>(slot, done, k))  \
  ORTWELD_TARGETS(X, store, kSlot, store(chunk + k * kLanes, x))                               \
  ORTWELD_TARGETS(X, finish, kSlot, store(chunk + k * kLanes, x))                              \
  ORTWELD_TARGETS(X, widen, kSlot, x = load(narrow + k * kLanes))                              \
  ORTWELD_TARGETS(X, finish_narrow, kSlot, store_upper_halves(narrow + k * kLanes, x))         \
  ORTWELD_FORMS(X, round, x = rounded(a))                                                      \
  ORTWELD_FORMS(X, at_least, x = at_least(x, a))                                               \
  ORTWELD_FORMS(X, at_most, x = at_most(x, a))                                                 \
  ORTWELD_FORMS(X, load, x = a)                                                                \
  ORTWELD_FORMS(X, add, x += a)                                                                \
  ORTWELD_FORMS(X, sub, x -= a)                                                                \
  ORTWELD_FORMS(X, sub_from, x = a - x)                                                        \
  ORTWELD_FORMS(X, mul, x *= a)                                                                \
  ORTWELD_FORMS(X, div, x /= a)                                                                \
  ORTWELD_FORMS(X, div_into, x = a / x)                                                        \
  ORTWELD_FORMS(X, max, x = unless_nan(a, at_least(x, a)))                                     \
  ORTWELD_FORMS(X, min, x = unless_nan(a, at_most(x, a)))                                      \
  ORTWELD_FORMS(X, leaky_relu, x = x < 0.0f ? x * a : x)                                       \
  ORTWELD_FORMS(X, neg, x = -a)                                                                \
  ORTWELD_FORMS(X, abs, x = Vector(VectorBits(a) & 0x7fffffff))                                \
  ORTWELD_FORMS(X, reciprocal, x = 1.0f / a)                                                   \
  ORTWELD_FORMS(X, sqrt, x = square_root(a))                                                   \
  ORTWELD_FORMS(X, relu, x = a < 0.0f ? Vector{} : a)                                          \
  ORTWELD_FORMS(X, exp, if constexpr (kHasFunctions) x = exponential(alone(a))[0])             \
  ORTWELD_FORMS(X, sigmoid, if constexpr (kHasFunctions) x = elementary::sigmoid(alone(a))[0]) \
  ORTWELD_FORMS(X, lt, masks[k] = ORTWELD_COMPARE(x, a, _CMP_LT_OQ))                           \
  ORTWELD_FORMS(X, le, masks[k] = ORTWELD_COMPARE(x, a, _CMP_LE_OQ))                           \
  ORTWELD_FORMS(X, gt, masks[k] = ORTWELD_COMPARE(x, a, _CMP_GT_OQ))                           \
  ORTWELD_FORMS(X, ge, masks[k] = ORTWELD_COMPARE(x, a, _CMP_GE_OQ))                           \
  ORTWELD_FORMS(X, unordered, masks[k] = ORTWELD_COMPARE(x, a, _CMP_UNORD_Q))                  \
  ORTWELD_FORMS(X, keep, x = pick(masks[k], x, a))                                             \
  ORTWELD_FORMS(X, replace, x = pick(masks[k], a, x))
// clang-format on

constexpr int kSlot = Formula::kSlot, kScalar = Formula::kScalar;
constexpr int kCopy = int(Shuffle::Form::copy), kSplat = int(Shuffle::Form::splat),
              kPermute = int(Shuffle::Form::permute);

constexpr bool is_last(Action action) {
  return action == Action::finish || action == Action::finish_narrow;
}

// A step, with all that it needs at hand.
struct Link {
  const void* code;
  Slot slot;
};

// Where the code of each kind of step begins.
struct Labels {
  struct Label {
    uint16_t code;
    const void* address;
  };

  Labels(std::initializer_list<Label> labels) {
    for (const auto [code, address] : labels) by_code[code] = address;
  }

  const void* by_code[Formula::kCodes] = {};
};

#define ORTWELD_LABEL(action, target, operand, ...) \
  {Formula::code_of(Action::action, target, operand), &&action##_##target##_##operand},

// clang-format off
#define ORTWELD_GO_TO(next) link = next; goto *link->code
#define ORTWELD_CODE(action, target, operand, ...)                                    \
  action##_##target##_##operand: {                                                    \
    const Slot& slot = link->slot;                                                    \
    [[maybe_unused]] float* const chunk = operand == kSlot ? slot.at(done) : nullptr; \
    [[maybe_unused]] BFloat16* const narrow = slot.narrow_at(done);                   \
    const Vector scalar = operand == kScalar ? splat(*slot.data) : Vector{};          \
    _Pragma("GCC unroll 8") for (int k = 0; k < kVectors; ++k) {                      \
      Vector& x = registers[target][k];                                               \
      [[maybe_unused]] Vector a = scalar;                                             \
      if constexpr (operand < kSlot) a = registers[operand % kSlot][k];               \
      if constexpr (operand == kSlot) a = load(chunk + k * kLanes);                   \
      __VA_ARGS__;                                                                    \
    }                                                                                 \
    if constexpr (is_last(Action::action)) continue;                                  \
    ORTWELD_GO_TO(link + 1);                                                          \
  }
// clang-format on

// The tensors that the code goes through. The processor's own prefetch stops whenever another step
// runs, so it serves only a long run.
struct Streams {
  static constexpr int kAhead = 1024;  // elements
  static constexpr int kMost = Formula::kMaxSlots + 1;

  float* data[kMost];
  bool is_narrow[kMost];
  int count = 0;
};

// For as many chunks of kVectors as fit between `done` and n. It gives where they end. Each step
// jumps straight to the next, since a loop around a switch takes longer than most steps do.
template <int kVectors, bool kHasFunctions>
[[gnu::noinline]] int64_t take_steps(const Formula& formula, const Slot* slots,
                                     const Streams& streams, int64_t done, int64_t n) {
  constexpr int kChunk = kVectors * kLanes;
  static const Labels labels{ORTWELD_STEPS(ORTWELD_LABEL)};
  Link links[Streams::kMost + Formula::kMaxSteps];
  Link* link = links;
  for (int k = 0; k < streams.count; ++k)
    *link++ = {streams.is_narrow[k] ? &&fetch_narrow : &&fetch,
               {streams.data[k], Operands::kWholeTile}};
  for (const auto [code, slot] : formula.steps) *link++ = {labels.by_code[code], slots[slot]};
  Vector registers[Formula::kRegisters][kVectors] = {};
  volatile Mask masks[kVectors];  // in memory, so that they crowd no register out
  for (; done + kChunk <= n; done += kChunk) {
    ORTWELD_GO_TO(links);
  fetch:
    prefetch(link->slot.data + done + Streams::kAhead, kChunk * sizeof(float));
    ORTWELD_GO_TO(link + 1);
  fetch_narrow:
    prefetch(link->slot.narrow_at(done + 2 * Streams::kAhead), kChunk * sizeof(BFloat16));
    ORTWELD_GO_TO(link + 1);
    ORTWELD_STEPS(ORTWELD_CODE)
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
    const auto& [is_scalar, is_narrow, shuffle] = formula.inputs[k];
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
    if (slots[k].mask == 0 || offset < operands.workspace_bytes) continue;
    streams.is_narrow[streams.count] =
        k < result ? formula.inputs[k].is_narrow : formula.has_narrow_result;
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
    if (formula.inputs[k].is_narrow) {
      memset(spare[k], 0, kTail * sizeof(BFloat16));
      memcpy(spare[k], slots[k].narrow_at(done), rest * sizeof(BFloat16));
    } else {
      for (int j = 0; j < kTail; j += kLanes)
        store(spare[k] + j, j < rest ? load_first(slots[k].at(done) + j, rest - j) : Vector{});
    }
    slots[k] = {spare[k], 0, nullptr};
  }
  slots[result] = {spare[result], 0, nullptr};
  streams.count = 0;
  take_steps<kTailVectors, kLanes == 16>(formula, slots, streams, done, done + kTail);
  if (formula.has_narrow_result) {
    memcpy(to + done * sizeof(BFloat16), spare[result], rest * sizeof(BFloat16));
    return;
  }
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

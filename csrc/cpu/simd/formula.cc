// Takes a formula's steps on several vectors at a time, which makes light of choosing each step.
#include "cpu/simd/floats.h"

namespace ortweld::cpu::ORTWELD_ISA {

#ifdef __AVX2__

namespace {

// The formula's registers take three quarters of the processor's.
constexpr int kLanes = Floats::kLanes, kVectors = kRegisterBytes / 8, kChunk = kVectors * kLanes;
using Register = Floats::Register;
using Unaligned = VectorOf<float, kLanes>::Type;
using Action = Formula::Action;

ORTWELD_INLINE Register square_root(Register x) {
#ifdef __AVX512F__
  return _mm512_maskz_sqrt_ps(0xffff, x);  // GCC 12 warns of the form without a mask
#else
  return _mm256_sqrt_ps(x);
#endif
}

#ifdef __AVX512F__
using Mask = __mmask16;
#define ORTWELD_COMPARE(x, a, relation) _mm512_cmp_ps_mask(x, a, relation)
ORTWELD_INLINE Register pick(Mask mask, Register yes, Register no) {
  return _mm512_mask_blend_ps(mask, no, yes);
}
#else
using Mask = Register;
#define ORTWELD_COMPARE(x, a, relation) _mm256_cmp_ps(x, a, relation)
ORTWELD_INLINE Register pick(Mask mask, Register yes, Register no) {
  return _mm256_blendv_ps(no, yes, mask);
}
#endif

// An input or the result moves on with each chunk, and a scalar or a value in between stays in its
// place.
struct Slot {
  float* data;
  int64_t moves;  // all ones, or 0
};

// `x` is a vector of the register, and `a` the operand's.
#define ORTWELD_CASE(action, target, operand, value, ...)                                      \
  case Formula::code_of(Action::action, target, operand): {                                    \
    [[maybe_unused]] Unaligned* const slot = place();                                          \
    [[maybe_unused]] const Register scalar =                                                   \
        operand == Formula::kScalar ? Floats(*reinterpret_cast<float*>(slot))[0] : Register{}; \
    _Pragma("GCC unroll 8") for (int k = 0; k < kVectors; ++k) {                               \
      Register& x = registers[target][k];                                                      \
      [[maybe_unused]] const Register a = value;                                               \
      __VA_ARGS__;                                                                             \
    }                                                                                          \
    break;                                                                                     \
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

void take_steps(const Formula::Step* first, const Formula::Step* last, const Slot* slots,
                int64_t n) {
  Register registers[Formula::kRegisters][kVectors] = {};
  volatile Mask masks[kVectors];  // in memory, so that they crowd no register out
  for (int64_t done = 0; done < n; done += kChunk) {
    for (const Formula::Step* step = first; step != last; ++step) {
      const auto place = [=] {
        const Slot& slot = slots[step->slot];
        return reinterpret_cast<Unaligned*>(slot.data + (done & slot.moves));
      };
      switch (step->code) {
        ORTWELD_CASE(store, 0, Formula::kSlot, x, slot[k] = x)
        ORTWELD_CASE(store, 1, Formula::kSlot, x, slot[k] = x)
        ORTWELD_CASE(store, 2, Formula::kSlot, x, slot[k] = x)
        ORTWELD_STEP(load, x = a)
        ORTWELD_STEP(add, x += a)
        ORTWELD_STEP(sub, x -= a)
        ORTWELD_STEP(sub_from, x = a - x)
        ORTWELD_STEP(mul, x *= a)
        ORTWELD_STEP(div, x /= a)
        ORTWELD_STEP(div_into, x = a / x)
        ORTWELD_STEP(max, x = (a > x) | (a != a) ? a : x)
        ORTWELD_STEP(min, x = (a < x) | (a != a) ? a : x)
        ORTWELD_STEP(leaky_relu, x = x < 0.0f ? x * a : x)
        ORTWELD_STEP(neg, x = -a)
        ORTWELD_STEP(abs, x = Register(Floats::Bits(a) & 0x7fffffff))
        ORTWELD_STEP(reciprocal, x = 1.0f / a)
        ORTWELD_STEP(sqrt, x = square_root(a))
        ORTWELD_STEP(relu, x = a < 0.0f ? Register{} : a)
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
}

void run(const Formula& formula, std::span<const float* const> inputs, float* out, int n) {
  alignas(64) float spare[Formula::kMaxSlots + 1][kChunk];
  Slot slots[Formula::kMaxSlots + 1];
  const size_t result = inputs.size();
  for (size_t k = 0; k < result; ++k)
    slots[k] = {const_cast<float*>(inputs[k]), int64_t(formula.scalars >> k & 1) - 1};
  slots[result] = {out, -1};
  for (size_t k = result + 1; k <= Formula::kMaxSlots; ++k) slots[k] = {spare[k], 0};
  const Formula::Step *first = formula.steps.data(), *last = first + formula.steps.size();
  const int whole = n / kChunk * kChunk, rest = n - whole;
  take_steps(first, last, slots, whole);
  if (rest == 0) return;
  // An input may end where its elements do, so the last of them are copied to a whole chunk.
  for (size_t k = 0; k < result; ++k) {
    if (slots[k].moves == 0) continue;
    for (float& element : spare[k]) element = 1;
    memcpy(slots[k].data = spare[k], inputs[k] + whole, rest * sizeof(float));
  }
  slots[result].data = spare[result];
  take_steps(first, last, slots, kChunk);
  memcpy(out + whole, spare[result], rest * sizeof(float));
}

}  // namespace

extern const FormulaLoop kFormula = run;

#else

extern const FormulaLoop kFormula = nullptr;

#endif

}  // namespace ortweld::cpu::ORTWELD_ISA

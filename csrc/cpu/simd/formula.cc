// Takes a formula's steps on half of the registers at a time, which makes light of choosing each
// step.
#include "cpu/simd/floats.h"

namespace ortweld::cpu::ORTWELD_ISA {

#ifdef __AVX2__

namespace {

constexpr int kLanes = Floats::kLanes, kRegisters = kRegisterBytes / 4,
              kChunk = kRegisters * kLanes;
using Register = Floats::Register;
using Unaligned = VectorOf<float, kLanes>::Type;

ORTWELD_INLINE Register square_root(Register x) {
#ifdef __AVX512F__
  return _mm512_maskz_sqrt_ps(0xffff, x);  // GCC 12 warns of the form without a mask
#else
  return _mm256_sqrt_ps(x);
#endif
}

// An input moves on with each chunk, and a uniform one or a value in between stays in its place.
struct Slot {
  float* data;
  int64_t moves;  // all ones, or 0
};

// `x` is a register of the accumulator, and a, b and c are the step's operands for it.
#define ORTWELD_STEP(action, ...)                                              \
  case Formula::Action::action: {                                              \
    [[maybe_unused]] Unaligned *as = place(0), *bs = place(1), *cs = place(2); \
    _Pragma("GCC unroll 16") for (int k = 0; k < kRegisters; ++k) {            \
      [[maybe_unused]] Unaligned &a = as[k], &b = bs[k], &c = cs[k];           \
      Register x = accumulator[k];                                             \
      __VA_ARGS__;                                                             \
      accumulator[k] = x;                                                      \
    }                                                                          \
    break;                                                                     \
  }

void take_steps(const Formula::Step* first, const Formula::Step* last, const Slot* slots,
                float* out, int64_t n) {
  for (int64_t done = 0; done < n; done += kChunk) {
    Register accumulator[kRegisters];
#pragma GCC unroll 16
    for (int k = 0; k < kRegisters; ++k) accumulator[k] = Register{};
    for (const Formula::Step* step = first; step != last; ++step) {
      const auto place = [=](int k) {
        const Slot& slot = slots[step->slots[k]];
        return reinterpret_cast<Unaligned*>(slot.data + (done & slot.moves));
      };
      switch (step->action) {
        ORTWELD_STEP(load, x = a)
        ORTWELD_STEP(store, a = x)
        ORTWELD_STEP(add, x += a)
        ORTWELD_STEP(sub, x -= a)
        ORTWELD_STEP(sub_from, x = a - x)
        ORTWELD_STEP(mul, x *= a)
        ORTWELD_STEP(div, x /= a)
        ORTWELD_STEP(div_into, x = a / x)
        ORTWELD_STEP(max, x = (a > x) | (a != a) ? a : x)
        ORTWELD_STEP(min, x = (a < x) | (a != a) ? a : x)
        ORTWELD_STEP(neg, x = -x)
        ORTWELD_STEP(abs, x = Register(Floats::Bits(x) & 0x7fffffff))
        ORTWELD_STEP(reciprocal, x = 1.0f / x)
        ORTWELD_STEP(sqrt, x = square_root(x))
        ORTWELD_STEP(relu, x = x < 0.0f ? Register{} : x)
        ORTWELD_STEP(leaky_relu, x = x < 0.0f ? x * a : x)
        ORTWELD_STEP(keep_if_lt, x = a < b ? x : c)
        ORTWELD_STEP(keep_if_le, x = a <= b ? x : c)
        default:
          __builtin_unreachable();
      }
    }
#pragma GCC unroll 16
    for (int k = 0; k < kRegisters; ++k)
      reinterpret_cast<Unaligned*>(out + done)[k] = accumulator[k];
  }
}

void run(const Formula& formula, std::span<const float* const> inputs, float* out, int n) {
  alignas(64) float spare[Formula::kMaxSlots + 1][kChunk];
  Slot slots[Formula::kMaxSlots];
  for (size_t k = 0; k < inputs.size(); ++k)
    slots[k] = {const_cast<float*>(inputs[k]), int64_t(formula.uniform >> k & 1) - 1};
  for (size_t k = inputs.size(); k < Formula::kMaxSlots; ++k) slots[k] = {spare[k], 0};
  const Formula::Step *first = formula.steps.data(), *last = first + formula.steps.size();
  const int whole = n / kChunk * kChunk, rest = n - whole;
  take_steps(first, last, slots, out, whole);
  if (rest == 0) return;
  // An input may end where its elements do, so the last of them are copied to a whole chunk.
  for (size_t k = 0; k < inputs.size(); ++k) {
    for (float& element : spare[k]) element = 1;
    memcpy(slots[k].data = spare[k], inputs[k] + (whole & slots[k].moves), rest * sizeof(float));
  }
  take_steps(first, last, slots, spare[Formula::kMaxSlots], kChunk);
  memcpy(out + whole, spare[Formula::kMaxSlots], rest * sizeof(float));
}

}  // namespace

extern const FormulaLoop kFormula = run;

#else

extern const FormulaLoop kFormula = nullptr;

#endif

}  // namespace ortweld::cpu::ORTWELD_ISA

#include "cpu/simd.h"

#include <cstdlib>

#include "core/lines.h"
#include "cpu/choosing.h"

namespace ortweld::cpu {

#define ORTWELD_DECLARE_ISA(isa)                                           \
  namespace isa {                                                          \
  extern const ElementwiseLoops kElementwise;                              \
  extern const ScatterLoops kScatters;                                     \
  extern const TileLoops kTiles;                                           \
  extern const MatMulLoops kMatMul;                                        \
  extern const Bf16Microkernels kPairs;                                    \
  extern const BlockLoops kBlocks;                                         \
  extern const FormulaLoops kFormulas;                                     \
  extern const ChoosingLoops kChoosing;                                    \
  constexpr Simd kSimd{#isa,   kElementwise, kScatters, kTiles,   kMatMul, \
                       kPairs, kBlocks,      kFormulas, kChoosing};        \
  }

ORTWELD_DECLARE_ISA(portable)
#ifdef __x86_64__
ORTWELD_DECLARE_ISA(avx2)
ORTWELD_DECLARE_ISA(avx512)
#endif

namespace {

const Simd& choose() {
  constexpr std::string_view kNames[] = {"portable", "avx2", "avx512"};
  const char* setting = std::getenv("ORTWELD_CPU_ISA");
  [[maybe_unused]] const size_t cap =
      setting && *setting ? parse_choice(setting, kNames, "ORTWELD_CPU_ISA") : 2;
#ifdef __x86_64__
  if (cap >= 2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return avx512::kSimd;
  }
  if (cap >= 1 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c")) {
    return avx2::kSimd;
  }
#endif
  return portable::kSimd;
}

}  // namespace

const Simd& simd() {
  static const Simd& chosen = choose();
  return chosen;
}

}  // namespace ortweld::cpu

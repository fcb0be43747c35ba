#include "cpu/interpreter/tables.h"

#include <cfenv>

namespace ortweld::cpu {
namespace {

constexpr int kValues = 1 << 16;

const float* make_table(Opcode opcode) {
  std::vector<uint32_t> bits(kValues);
  for (uint32_t k = 0; k < kValues; ++k) bits[k] = k << 16;
  // It is never freed, since a run may still read it while the process exits.
  float* table = new float[kValues];
  // This session may flush subnormals to zero, and the table serves the others too.
  std::fenv_t own;
  std::fegetenv(&own);
  std::fesetenv(FE_DFL_ENV);
  simd().elementwise.apply(opcode, DType::f32)(table, bits.data(), nullptr, nullptr, kValues);
  std::fesetenv(&own);
  return table;
}

// A gather instruction is no faster than this, and on some processors much slower.
template <Opcode kOpcode>
void look_up(void* out, const void* floats, const void*, const void*, int n) {
  static const float* const kTable = make_table(kOpcode);
  const float* table = kTable;
  const float* from = static_cast<const float*>(floats);
  float* to = static_cast<float*>(out);
#pragma GCC unroll 8
  for (int k = 0; k < n; ++k) to[k] = table[bit_cast<uint32_t>(from[k]) >> 16];
}

}  // namespace

BlockLoop tabulated(Opcode opcode) {
  if (opcode == Opcode::gelu) return look_up<Opcode::gelu>;
  if (opcode == Opcode::gelu_tanh) return look_up<Opcode::gelu_tanh>;
  return nullptr;
}

}  // namespace ortweld::cpu

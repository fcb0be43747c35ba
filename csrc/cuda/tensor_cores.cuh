// The instructions that bring 16 bytes at a time from memory to the tensor cores.
#pragma once

#include "cuda/pack.cuh"

namespace ortweld::cuda {

// Four 8 x 16-byte pieces of an operand, as the tensor cores take them.
using Fragment = Pack<uint32_t, 4>;

// With a branch, each copy would wait for the one before it.
__device__ __forceinline__ void copy_pack(void* shared, const void* source, bool is_inside) {
#if __CUDA_ARCH__ >= 800
  const auto address = uint32_t(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
               "r"(is_inside ? 16 : 0));
#else
  *static_cast<uint4*>(shared) = is_inside ? *static_cast<const uint4*>(source) : uint4{};
#endif
}

// Each lane names one row of one piece.
template <bool kTransposes>
__device__ __forceinline__ Fragment load_fragment(const void* row) {
  Fragment f;
#define ORTWELD_LOAD(suffix)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])                          \
               : "r"(uint32_t(__cvta_generic_to_shared(row))))
  if constexpr (kTransposes) {
    ORTWELD_LOAD(".trans");
  } else {
    ORTWELD_LOAD("");
  }
#undef ORTWELD_LOAD
  return f;
}

// The tensor cores would cut a float32's last bits off, which biases every sum.
template <class T>
__device__ __forceinline__ Fragment rounded(Fragment fragment) {
  if constexpr (kSame<T, float>) {
#pragma unroll
    for (uint32_t& bits : fragment.values)
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  }
  return fragment;
}

// Adds 16 rows times 8 columns, over 32 bytes of depth.
template <class T>
__device__ __forceinline__ void multiply_add(float (&c)[4], const Fragment& a, uint32_t b0,
                                             uint32_t b1) {
#define ORTWELD_MULTIPLY(shape, type)                              \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, float>) {
    ORTWELD_MULTIPLY("m16n8k8", "tf32");
  } else if constexpr (kSame<T, Float16>) {
    ORTWELD_MULTIPLY("m16n8k16", "f16");
  } else {
    ORTWELD_MULTIPLY("m16n8k16", "bf16");
  }
#undef ORTWELD_MULTIPLY
}

}  // namespace ortweld::cuda

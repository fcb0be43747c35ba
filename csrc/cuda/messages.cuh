// Reading a scatter's messages on the GPU.
#pragma once

#include "cuda/index_check.h"
#include "cuda/launch.cuh"

namespace ortweld::cuda {

// The source row for a position, or -1 after reporting a bad index.
__device__ __forceinline__ int64_t source_row(const Messages& messages, int64_t position,
                                              Reporter report) {
  if (messages.index.data == nullptr) return position;
  const int64_t given = messages.index[position * messages.index_stride];
  const int64_t row = ortweld::normalize(given, messages.source_rows);
  if (row < 0) report(given, messages.source_rows);
  return row;
}

// kLength columns of one message. Loading and using are apart, so that loads can overlap.
template <class T, int kLength, Form kForm>
struct Message {
  static constexpr int kOperands = kForm == Form::own_operands ? kLength : 1;
  Pack<T, kLength> source;
  Pack<T, kOperands> operand;

  static __device__ __forceinline__ int64_t operand_column(const Messages& messages,
                                                           int64_t column) {
    if (kForm == Form::plain || kForm == Form::own_operands) return column;
    return column < messages.operand_run ? 0 : column / messages.operand_run;
  }

  // With 32-bit numbers, each address costs one instruction.
  template <class Int>
  __device__ __forceinline__ void load(const Messages& messages, Int row, Int column, Int position,
                                       Int operand_column) {
    source = source.load(static_cast<const T*>(messages.source) + column,
                         int64_t(row) * Int(messages.source_stride));
    if (kForm == Form::plain || (kForm != Form::scaled && messages.operand == nullptr)) return;
    operand = operand.load(static_cast<const T*>(messages.operand) + operand_column,
                           int64_t(position) * Int(messages.operand_stride));
  }

  __device__ __forceinline__ Wide<T> at(const Messages& messages, int k) const {
    if constexpr (kForm == Form::plain) {
      return widen(source[k]);
    } else if constexpr (kForm == Form::scaled) {
#if __CUDA_ARCH__ >= 800
      if constexpr (kSame<T, BFloat16>) return product_in_pairs(k);
#endif
      return round_to<T>(widen(source[k]) * widen(operand[0]));
    } else {
      return messages.transform<T>(widen(source[k]), widen(operand[k % kOperands]));
    }
  }

  // One instruction multiplies and rounds two columns, to the same bits as by way of float32.
  __device__ __forceinline__ float product_in_pairs(int k) const {
    constexpr uint32_t kNegativeZeros = 0x80008000;
    uint32_t products;
    asm("{ .reg .b32 a, b; mov.b32 a, {%1, %2}; mov.b32 b, {%3, %3}; fma.rn.bf16x2 %0, a, b, %4; }"
        : "=r"(products)
        : "h"(source[k & ~1].bits), "h"(source[k | 1].bits), "h"(operand[0].bits),
          "r"(kNegativeZeros));
    return bit_cast<float>(k & 1 ? products & 0xffff0000 : products << 16);
  }
};

// 16 bytes of totals. With 16-bit values, longer packs leave too few lanes to a row.
template <class T>
inline constexpr int kRowPack = 16 / sizeof(Wide<T>);

// Calls visitor.template operator()<kLength, kForm>() with the widest access that the job allows.
template <class T, class Visitor>
void visit_access(const ScatterJob& job, Visitor&& visitor) {
  constexpr int kLength = kRowPack<T>;
  const bool packed = moves_in_packs(job, kLength);
  const Form form = job.form();
  if (form == Form::plain) {
    packed ? visitor.template operator()<kLength, Form::plain>()
           : visitor.template operator()<1, Form::plain>();
  } else if constexpr (kFloating<Wide<T>>) {
    !packed                      ? visitor.template operator()<1, Form::shared_operand>()
    : form == Form::own_operands ? visitor.template operator()<kLength, Form::own_operands>()
    : form == Form::scaled       ? visitor.template operator()<kLength, Form::scaled>()
                                 : visitor.template operator()<kLength, Form::shared_operand>();
  }
}

}  // namespace ortweld::cuda

// Reading a scatter's messages on the GPU.
#pragma once

#include "cuda/index_check.h"
#include "cuda/pack.cuh"

namespace ortweld::cuda {

// How the operand is read. A template parameter, so that plain scatters need few registers.
enum class Form { plain, shared_operand, own_operands };

inline Form form_of(const Messages& messages, int pack_length) {
  if (!messages.transformed()) return Form::plain;
  const bool own = messages.operand != nullptr && messages.operand_run < pack_length;
  return own ? Form::own_operands : Form::shared_operand;
}

// The source row for each position, or -1 after reporting a bad index. All loads come first.
template <class Position, int kCount>
__device__ __forceinline__ void source_rows(const Messages& messages,
                                            const Position (&positions)[kCount],
                                            int64_t (&rows)[kCount], Reporter report) {
#pragma unroll
  for (int k = 0; k < kCount; ++k) rows[k] = positions[k];
  if (messages.index.data == nullptr) return;
#pragma unroll
  for (int k = 0; k < kCount; ++k) rows[k] = messages.index[rows[k] * messages.index_stride];
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    const int64_t given = rows[k];
    rows[k] = ortweld::normalize(given, messages.source_rows);
    if (rows[k] < 0) report(given, messages.source_rows);
  }
}

// kLength columns of one message. Loading and using are apart, so that loads can overlap.
template <class T, int kLength, Form kForm>
struct Message {
  static constexpr int kOperands = kForm == Form::own_operands ? kLength : 1;
  Pack<T, kLength> source;
  Pack<T, kOperands> operand;

  static __device__ __forceinline__ int64_t operand_column(const Messages& messages,
                                                           int64_t column) {
    return kForm == Form::shared_operand ? column / messages.operand_run : column;
  }

  __device__ __forceinline__ void load_source(const Messages& messages, int64_t row,
                                              int64_t column) {
    source = source.load(messages.source, row * messages.source_stride + column);
  }

  __device__ __forceinline__ void load_operand(const Messages& messages, int64_t position,
                                               int64_t column) {
    if (kForm == Form::plain || messages.operand == nullptr) return;
    operand = operand.load(messages.operand, position * messages.operand_stride + column);
  }

  __device__ __forceinline__ Wide<T> at(const Messages& messages, int k) const {
    if constexpr (kForm == Form::plain) {
      return widen(source[k]);
    } else {
      return messages.transform<T>(widen(source[k]), widen(operand[k % kOperands]));
    }
  }
};

// Calls visitor.template operator()<kLength, kForm>() with the widest access that the job allows.
template <class T, class Visitor>
void visit_access(const Messages& messages, bool packed, Visitor&& visitor) {
  constexpr int kLength = 16 / sizeof(T);
  const Form form = form_of(messages, packed ? kLength : 1);
  if (form == Form::plain) {
    packed ? visitor.template operator()<kLength, Form::plain>()
           : visitor.template operator()<1, Form::plain>();
  } else if constexpr (kFloating<Wide<T>>) {
    form == Form::own_operands ? visitor.template operator()<kLength, Form::own_operands>()
    : packed                   ? visitor.template operator()<kLength, Form::shared_operand>()
                               : visitor.template operator()<1, Form::shared_operand>();
  }
}

}  // namespace ortweld::cuda

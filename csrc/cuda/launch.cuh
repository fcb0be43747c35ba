// Launching a thread per item, and moving several elements at once.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/runtime.h"

namespace ortweld::cuda {

inline constexpr int kBlockThreads = 256;

__device__ __forceinline__ int64_t thread_number() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

template <int kThreads = kBlockThreads, class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t threads, cudaStream_t stream,
            const Arguments&... arguments) {
  if (threads == 0) return;
  require(ceil_div(threads, kThreads) <= INT32_MAX, "the tensor is too large for one launch");
  kernel<<<unsigned(ceil_div(threads, kThreads)), kThreads, 0, stream>>>(arguments...);
  check(cudaGetLastError());
}

// Whether a job's rows can be moved `length` elements at a time, in aligned 16-byte accesses.
inline bool moves_in_packs(const ScatterJob& job, int length) {
  const Messages& messages = job.messages;
  const bool heads_fit = messages.scale == nullptr || messages.head_width % length == 0;
  return job.width % length == 0 && is_aligned(job.output) && is_aligned(messages.source) &&
         (job.data_is_scalar || is_aligned(job.data)) && heads_fit;
}

}  // namespace ortweld::cuda

#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace ortweld::cuda {
namespace {

template <class T, int kLength>
__global__ void normalize_packs(const __grid_constant__ NormalizeJob job) {
  using P = Pack<T, kLength>;
  const int64_t offset = thread_number() * kLength, position = offset / job.width;
  if (position >= job.count) return;
  P values = P::load(job.values, offset);
  const int64_t row = ortweld::normalize(job.index[position], job.rows);
  const P entries =
      row < 0 ? P::repeat(T{}) : P::load(job.table, offset + (row - position) * job.width);
  const Wide<T> epsilon = widen(*static_cast<const T*>(job.epsilon));
#pragma unroll
  for (int k = 0; k < kLength; ++k) {
    values[k] = narrow<T>(job.apply<T>(widen(values[k]), widen(entries[k]), epsilon));
  }
  values.store(job.output, offset);
}

}  // namespace

void normalize(cudaStream_t stream, const NormalizeJob& job) {
  const int64_t elements = job.count * job.width;
  const bool packed = job.width % 4 == 0 && is_aligned(job.values) && is_aligned(job.output);
  visit_reducible(job.type, [&](auto tag) {
    using T = decltype(tag);
    if constexpr (kFloating<Wide<T>>) {
      packed ? launch(normalize_packs<T, 4>, elements / 4, stream, job)
             : launch(normalize_packs<T, 1>, elements, stream, job);
    }
  });
}

}  // namespace ortweld::cuda

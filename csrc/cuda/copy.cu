#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace ortweld::cuda {
namespace {

__device__ uint64_t zero_bits = 0;

struct Walk {
  int64_t count;
  int rank;
  int64_t sizes[kMaxScatterRank], strides[kMaxScatterRank];
};

template <class T>
__global__ void copy_strided(const T* source, const __grid_constant__ Walk walk, T* target) {
  int64_t rest = thread_number(), offset = 0;
  if (rest >= walk.count) return;
  for (int d = walk.rank - 1; d > 0; --d) {
    offset += rest % walk.sizes[d] * walk.strides[d];
    rest /= walk.sizes[d];
  }
  target[thread_number()] = source[offset + rest * walk.strides[0]];
}

// From one value or from a dense tensor.
template <class T>
__global__ void copy_flat(const T* source, bool repeats, int64_t count, T* target) {
  constexpr int kLength = 16 / sizeof(T);
  using P = Pack<T, kLength>;
  const int64_t first = thread_number() * kLength;
  if (first + kLength <= count) {
    (repeats ? P::repeat(*source) : P::load(source, first)).store(target, first);
  } else {
    for (int64_t k = first; k < count; ++k) target[k] = source[repeats ? 0 : k];
  }
}

__global__ void write_row_numbers(const NumberingJob job, const Reporter report) {
  const int64_t k = thread_number();
  if (k >= job.count) return;
  const int64_t batch = k / job.entries;
  const int64_t entry = job.index[k - job.skipped(batch)];
  job.rows[k] = job.row(batch, entry);
  if (normalize(entry, job.length) < 0) report(entry, job.length);
}

__global__ void copy_flag(const Bool* flag, Posted* target) {
  *target = *flag != 0 ? Posted::yes : Posted::no;
}

}  // namespace

void post_flag(cudaStream_t stream, const Bool* flag, Posted* target) {
  launch<1>(copy_flag, 1, stream, flag, target);
}

void number_rows(cudaStream_t stream, const NumberingJob& job) {
  IndexCheck index_check(stream, job.policy.check);
  launch(write_row_numbers, job.count, stream, job, index_check.reporter());
  index_check.finish();
}

const void* zeros() {
  void* address;
  check(cudaGetSymbolAddress(&address, zero_bits));
  return address;
}

void copy(cudaStream_t stream, DType type, const void* source, const Layout& layout, void* target) {
  require(layout.sizes.rank() <= kMaxScatterRank, "more than ", kMaxScatterRank, " dimensions");
  Walk walk{layout.sizes.count(), layout.sizes.rank(), {}, {}};
  std::copy(layout.sizes.begin(), layout.sizes.end(), walk.sizes);
  std::copy(layout.strides[0].begin(), layout.strides[0].end(), walk.strides);
  const bool repeats = walk.strides[0] == 0;
  const bool flat = walk.rank == 1 && is_aligned(target) &&
                    (repeats || (walk.strides[0] == 1 && is_aligned(source)));
  visit_bits(type, [&](auto tag) {
    using T = decltype(tag);
    const T* from = static_cast<const T*>(source);
    T* to = static_cast<T*>(target);
    if (flat) {
      launch(copy_flat<T>, ceil_div(walk.count, 16 / sizeof(T)), stream, from, repeats, walk.count,
             to);
    } else {
      launch(copy_strided<T>, walk.count, stream, from, walk, to);
    }
  });
}

}  // namespace ortweld::cuda

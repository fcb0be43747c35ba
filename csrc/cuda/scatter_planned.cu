// A thread owns 16 bytes of one output row and adds that row's messages in registers.
//
// Hub rows would hold up the grid, so the sorted messages are also cut into equal chunks. A first
// launch sums each chunk that lies within one row; owners then add those sums in their place.
#include "core/fold.h"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/messages.cuh"

namespace ortweld::cuda {
namespace {

constexpr int kUnroll = 4;
// A bounded number of chunks keeps their sums' memory independent of the number of messages.
constexpr int64_t kMaxChunks = 16384, kMinChunk = 64, kMaxWithoutChunks = 512;

struct Chunks {
  int32_t length, count;
  void* sums;
};

template <class T, int kLength, Form kForm, bool kAdds>
struct Accumulator {
  using Totals = Pack<Wide<T>, kLength>;
  using M = Message<T, kLength, kForm>;

  const ScatterJob& job;
  int64_t column;
  Totals totals;

  __device__ __forceinline__ Reduction reduction() const {
    return kAdds ? Reduction::add : job.reduction;
  }

  __device__ __forceinline__ void start_empty() {
    using W = Wide<T>;
    totals = Totals::repeat(reduction() == Reduction::max   ? Folder<Fold::max, W>::identity()
                            : reduction() == Reduction::min ? Folder<Fold::min, W>::identity()
                            : reduction() == Reduction::mul ? W(1)
                                                            : -W(0));
  }

  __device__ __forceinline__ void add_messages(int32_t slot, int32_t end, Reporter report) {
    const Messages& messages = job.messages;
    const int64_t operand_column = M::operand_column(messages, column);
    for (; slot < end; slot += kUnroll) {
      int32_t positions[kUnroll];
      int64_t rows[kUnroll];
      M loaded[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) positions[u] = job.plan.position(lesser(slot + u, end - 1));
#pragma unroll
      for (int u = 0; u < kUnroll; ++u)
        loaded[u].load_operand(messages, positions[u], operand_column);
      source_rows(messages, positions, rows, report);
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (slot + u >= end) rows[u] = -1;
        if (rows[u] >= 0) loaded[u].load_source(messages, rows[u], column);
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (rows[u] < 0) continue;
#pragma unroll
        for (int k = 0; k < kLength; ++k)
          totals[k] = reduce(reduction(), totals[k], loaded[u].at(messages, k));
      }
    }
  }

  __device__ __forceinline__ void add_chunks(const Chunks& chunks, int32_t chunk, int32_t end) {
#pragma unroll 8
    for (; chunk < end; ++chunk) {
      const Totals sums = Totals::load(chunks.sums, chunk * job.width + column);
#pragma unroll
      for (int k = 0; k < kLength; ++k) totals[k] = reduce(reduction(), totals[k], sums[k]);
    }
  }
};

template <class T, int kLength, Form kForm, bool kAdds>
__global__ void sum_chunks(const __grid_constant__ ScatterJob job, Chunks chunks, Reporter report) {
  const int64_t packs = job.width / kLength, chunk = thread_number() / packs;
  if (chunk >= chunks.count) return;
  const int32_t first = int32_t(chunk) * chunks.length, end = first + chunks.length;
  if (job.plan.begin(job.plan.first_row_from(first + 1)) < end) return;
  Accumulator<T, kLength, kForm, kAdds> sum{job, (thread_number() - chunk * packs) * kLength, {}};
  sum.start_empty();
  sum.add_messages(first, end, report);
  sum.totals.store(chunks.sums, chunk * job.width + sum.column);
}

template <class T, int kLength, Form kForm, bool kAdds>
__global__ void sum_rows(const __grid_constant__ ScatterJob job, Chunks chunks, Reporter report) {
  const int64_t packs = job.width / kLength, row = thread_number() / packs;
  if (row >= job.rows) return;
  Accumulator<T, kLength, kForm, kAdds> sum{job, (thread_number() - row * packs) * kLength, {}};
  const int64_t offset = row * job.width + sum.column;
  int32_t slot = job.plan.begin(row);
  const int32_t end = job.plan.begin(row + 1), count = end - slot;

  using Stored = Pack<T, kLength>;
  Stored stored = job.data == nullptr  ? Stored::repeat(T{})
                  : job.data_is_scalar ? Stored::repeat(*static_cast<const T*>(job.data))
                                       : Stored::load(job.data, offset);
#pragma unroll
  for (int k = 0; k < kLength; ++k) sum.totals[k] = job.start<T>(widen(stored[k]), count);

  // The head up to the first whole chunk, the whole chunks, then the tail.
  int32_t stop = end, chunk = 0, last_chunk = 0;
  if (count >= chunks.length) {
    chunk = int32_t(ceil_div(slot, chunks.length));
    last_chunk = end / chunks.length;
    stop = chunk * chunks.length;
  }
  while (true) {
    sum.add_messages(slot, stop, report);
    if (stop == end) break;
    sum.add_chunks(chunks, chunk, last_chunk);
    slot = last_chunk * chunks.length;
    stop = end;
  }

#pragma unroll
  for (int k = 0; k < kLength; ++k) {
    if (job.divide_by_count) sum.totals[k] = round_to<T>(sum.totals[k]) / counted<T>(count);
    stored[k] = narrow<T>(sum.totals[k]);
  }
  stored.store(job.output, offset);
}

template <class T>
__global__ void mean_rows(const __grid_constant__ ScatterJob job) {
  const int64_t offset = thread_number(), row = offset / job.width;
  if (row >= job.rows) return;
  const int32_t first = job.plan.begin(row), end = greater(first, job.plan.begin(row + 1));
  const T* updates = static_cast<const T*>(job.messages.source) + (offset - row * job.width);
  auto total = Mean<T>::promote(job.datum<T>(offset));
#pragma unroll 4
  for (int32_t slot = first; slot < end; ++slot) {
    total += Mean<T>::promote(widen(updates[job.plan.position(slot) * job.messages.source_stride]));
  }
  static_cast<T*>(job.output)[offset] = Mean<T>::finish(total, end - first);
}

template <class T>
struct Launcher {
  Context& context;
  const ScatterJob& job;
  Reporter report;

  template <int kLength, Form kForm>
  void operator()() const {
    job.reduction == Reduction::add ? run<kLength, kForm, true>() : run<kLength, kForm, false>();
  }

  template <int kLength, Form kForm, bool kAdds>
  void run() const {
    const int32_t count = job.plan.count;
    Chunks chunks{count + 1, 0, nullptr};
    if (count > kMaxWithoutChunks) {
      chunks.length = int32_t(greater(kMinChunk, ceil_div(count, kMaxChunks)));
      chunks.count = count / chunks.length;
      chunks.sums = context.scratch_array<Wide<T>>(chunks.count * job.width);
    }
    const cudaStream_t stream = stream_of(context);
    const int64_t packs = job.width / kLength;
    launch(sum_chunks<T, kLength, kForm, kAdds>, chunks.count * packs, stream, job, chunks, report);
    launch(sum_rows<T, kLength, kForm, kAdds>, job.rows * packs, stream, job, chunks, report);
  }
};

}  // namespace

void scatter_planned(Context& context, const ScatterJob& job, Reporter report) {
  visit_reducible(job.type, [&](auto tag) {
    using T = decltype(tag);
    if (job.reduction == Reduction::mean) {
      return launch(mean_rows<T>, job.rows * job.width, stream_of(context), job);
    }
    visit_access<T>(job.messages, moves_in_packs(job, 16 / sizeof(T)),
                    Launcher<T>{context, job, report});
  });
}

}  // namespace ortweld::cuda

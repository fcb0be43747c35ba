// A thread takes 16 bytes of one update and applies them with atomics.
#include "cuda/atomics.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/messages.cuh"

namespace ortweld::cuda {
namespace {

using Claim = unsigned long long;

// They cover this many positions and rows, and repeat after that.
struct Claims {
  const Claim* by_row;
  int64_t positions, rows;
};

template <class T, int kLength, bool kScaled>
__global__ void apply_rows(const __grid_constant__ ScatterJob job, Reporter report) {
  const int64_t packs = job.width / kLength, position = thread_number() / packs;
  if (position >= job.destinations.count) return;
  const int64_t column = (thread_number() - position * packs) * kLength;
  const int64_t source = source_row(job.messages, position, report);
  if (source < 0) return;
  Message<T, kLength, kScaled> message;
  message.load(job.messages, source, column, position, message.head_of(job.messages, column));
  const int64_t row = job.destinations.row(job.destinations.locate(position), report);
  if (row < 0) return;
  Pack<T, kLength> update;
#pragma unroll
  for (int k = 0; k < kLength; ++k) update[k] = message.at(k);
  apply(job.reduction, static_cast<T*>(job.output) + row * job.width + column, update);
}

// For single elements. Neighbours that land side by side, as under a full-size index that repeats
// along its rows, still go in one vector atomic.
template <class T>
__global__ void apply_elements(const __grid_constant__ ScatterJob job, Reporter report) {
  constexpr int kLength = 16 / sizeof(T);
  const Destinations& to = job.destinations;
  const int64_t position = thread_number() * kLength;
  if (position >= to.count) return;
  const auto update = Pack<T, kLength>::load(job.messages.source, position);
  const Destinations::Place place = to.locate(position);
  int64_t rows[kLength];
  bool adjacent = true;
#pragma unroll
  for (int k = 0; k < kLength; ++k) {
    rows[k] = to.row(to.advance(place, k), report);
    adjacent &= rows[k] == rows[0] + k;
  }
  T* output = static_cast<T*>(job.output);
  if (adjacent && rows[0] % kLength == 0) return apply(job.reduction, output + rows[0], update);
#pragma unroll
  for (int k = 0; k < kLength; ++k) {
    if (rows[k] >= 0) apply(job.reduction, output + rows[k], update[k]);
  }
}

// Without a reduction the last update wins: each row is claimed by its highest position.
__global__ void claim_rows(const __grid_constant__ Destinations to, Claim* claims,
                           Reporter report) {
  const int64_t position = thread_number();
  if (position >= to.count) return;
  const int64_t row = to.row(to.locate(position), report);
  if (row >= 0) atomicMax(claims + row, Claim(position));
}

template <class T, int kLength>
__global__ void write_claimed(const __grid_constant__ ScatterJob job, Claims claims) {
  const int64_t packs = job.width / kLength, position = thread_number() / packs;
  if (position >= job.destinations.count) return;
  const int64_t column = (thread_number() - position * packs) * kLength;
  const int64_t row = job.destinations.row(job.destinations.locate(position), Reporter{nullptr});
  const int64_t line = position < claims.positions ? 0 : position / claims.positions;
  if (row < 0 ||
      claims.by_row[row - line * claims.rows] != Claim(position - line * claims.positions))
    return;
  Pack<T, kLength>::load(job.messages.source, position * job.width + column)
      .store(job.output, row * job.width + column);
}

void overwrite(Context& context, const ScatterJob& job, Reporter report) {
  const cudaStream_t stream = stream_of(context);
  const int64_t count = job.destinations.count;
  // If every line of the output has the same index, the claims of the first serve all.
  Destinations claimants = job.destinations;
  int64_t claimed_rows = job.rows;
  if (claimants.rank == 2 && claimants.index_strides[0] == 0 && claimants.row_strides[0] > 0 &&
      claimants.row_strides[1] == 0 &&
      claimants.steps[0] * claimants.limits[0] <= claimants.row_strides[0]) {
    claimants.count = claimants.sizes[1];
    claimed_rows = claimants.row_strides[0];
  }
  Claim* claims = context.scratch_array<Claim>(claimed_rows);
  if (claimed_rows > 0) check(cudaMemsetAsync(claims, 0, claimed_rows * sizeof(Claim), stream));
  launch(claim_rows, claimants.count, stream, claimants, claims, report);
  const Claims found{claims, claimants.count, claimed_rows};
  visit_bits(job.type, [&](auto tag) {
    using T = decltype(tag);
    constexpr int kLength = 16 / sizeof(T);
    if (moves_in_packs(job, kLength)) {
      launch(write_claimed<T, kLength>, count * job.width / kLength, stream, job, found);
    } else {
      launch(write_claimed<T, 1>, count * job.width, stream, job, found);
    }
  });
}

bool has_packed_elements(const ScatterJob& job, int length) {
  const Destinations& to = job.destinations;
  const Messages& messages = job.messages;
  return job.width == 1 && to.sizes[to.rank - 1] % length == 0 && messages.source_stride == 1 &&
         messages.scale == nullptr && messages.index.data == nullptr &&
         is_aligned(messages.source) && is_aligned(job.output);
}

template <class T>
struct Launcher {
  cudaStream_t stream;
  const ScatterJob& job;
  Reporter report;

  template <int kLength, bool kScaled>
  void operator()() const {
    launch(apply_rows<T, kLength, kScaled>, job.destinations.count * job.width / kLength, stream,
           job, report);
  }
};

}  // namespace

void scatter_atomic(Context& context, const ScatterJob& job, Reporter report) {
  if (job.destinations.count == 0) return;
  if (job.reduction == Reduction::none) return overwrite(context, job, report);
  const cudaStream_t stream = stream_of(context);
  visit_reducible(job.type, [&](auto tag) {
    using T = Wide<decltype(tag)>;  // 16-bit jobs never come here
    constexpr int kLength = 16 / sizeof(T);
    if (has_packed_elements(job, kLength)) {
      return launch(apply_elements<T>, job.destinations.count / kLength, stream, job, report);
    }
    visit_access<T>(job, Launcher<T>{stream, job, report});
  });
}

}  // namespace ortweld::cuda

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

// Without a reduction the last update wins: each row is claimed by its highest position, plus 1.
__global__ void claim_rows(const __grid_constant__ Destinations to, Claim* claims,
                           Reporter report) {
  const int64_t position = thread_number();
  if (position >= to.count) return;
  const int64_t row = to.row(to.locate(position), report);
  if (row >= 0) atomicMax(claims + row, Claim(position + 1));
}

template <class T, int kLength>
__global__ void write_claimed(const __grid_constant__ ScatterJob job, Claims claims) {
  const int64_t packs = job.width / kLength, position = thread_number() / packs;
  if (position >= job.destinations.count) return;
  const int64_t column = (thread_number() - position * packs) * kLength;
  const int64_t row = job.destinations.row(job.destinations.locate(position), Reporter{nullptr});
  const int64_t line = position < claims.positions ? 0 : position / claims.positions;
  if (row < 0 ||
      claims.by_row[row - line * claims.rows] != Claim(position - line * claims.positions + 1))
    return;
  Pack<T, kLength>::load(job.messages.source, position * job.width + column)
      .store(job.output, row * job.width + column);
}

// Single elements that fall far apart cost more than the rest of the output does. This writes all
// of it once instead, from the updates or the data. A thread has one pack of each of several lines.
template <class T, int kLength>
__global__ void write_lines(const __grid_constant__ ScatterJob job, Claims claims,
                            int64_t lines_per_thread) {
  using P = Pack<T, kLength>;
  const int64_t packs = claims.rows / kLength, column = thread_number() % packs * kLength;
  const int64_t first = thread_number() / packs * lines_per_thread;
  const int64_t end = lesser(first + lines_per_thread, job.destinations.sizes[0]);
  const auto claimed = Pack<Claim, kLength>::load(claims.by_row, column);
  const T* updates = static_cast<const T*>(job.messages.source);
#pragma unroll 4
  for (int64_t line = first; line < end; ++line) {
    const int64_t offset = line * claims.rows + column;
    P values = job.data_is_scalar ? P::repeat(*static_cast<const T*>(job.data))
                                  : P::load(job.data, offset);
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      if (claimed[k] != 0) values[k] = updates[line * claims.positions + int64_t(claimed[k]) - 1];
    }
    values.store(job.output, offset);
  }
}

void start_from_data(cudaStream_t stream, const ScatterJob& job) {
  if (job.data == job.output) return;
  copy(stream, job.type, job.data, {{job.rows * job.width}, {{job.data_is_scalar ? 0 : 1}}},
       job.output);
}

void overwrite(Context& context, const ScatterJob& job, IndexCheck& index_check) {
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
  launch(claim_rows, claimants.count, stream, claimants, claims, index_check.reporter());
  index_check.mark_end();
  const Claims found{claims, claimants.count, claimed_rows};
  visit_bits(job.type, [&](auto tag) {
    using T = decltype(tag);
    constexpr int kLength = 16 / sizeof(T);
    constexpr int kLinePack = 4, kLinesPerThread = 8;
    const int64_t lines = count / claimants.count;
    if (lines > 1 && job.width == 1 && job.rows == lines * claimed_rows &&
        claimed_rows % kLinePack == 0 && job.data != job.output && is_aligned(job.output) &&
        (job.data_is_scalar || is_aligned(job.data))) {
      const int64_t threads = ceil_div(lines, kLinesPerThread) * claimed_rows / kLinePack;
      return launch(write_lines<T, kLinePack>, threads, stream, job, found, kLinesPerThread);
    }
    start_from_data(stream, job);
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

void scatter_atomic(Context& context, const ScatterJob& job, IndexCheck& index_check) {
  const cudaStream_t stream = stream_of(context);
  if (job.destinations.count == 0) return start_from_data(stream, job);
  if (job.reduction == Reduction::none) return overwrite(context, job, index_check);
  start_from_data(stream, job);
  const Reporter report = index_check.reporter();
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

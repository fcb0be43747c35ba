// The moves on CUDA. A thread copies one word, of up to 16 bytes.
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_scan.cuh>

#include "core/moves.h"
#include "cuda/atomics.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace ortweld::cuda {
namespace {

struct CountsAsOne {
  __host__ __device__ int32_t operator()(Bool flag) const { return flag != 0; }
};

// Calls visitor(Word{}) with the widest word that divides these sizes and addresses.
template <class Visitor, class... Pointers>
void visit_word(int64_t bytes, Visitor&& visitor, Pointers... pointers) {
  const uint64_t bits = (uint64_t(bytes) | ... | reinterpret_cast<uint64_t>(pointers));
  if (bits % 16 == 0) return visitor(uint4{});
  if (bits % 8 == 0) return visitor(uint64_t{});
  if (bits % 4 == 0) return visitor(uint32_t{});
  if (bits % 2 == 0) return visitor(uint16_t{});
  visitor(uint8_t{});
}

// Takes the last digit, in this base, off a thread's number. In 64 bits a division is slow.
__device__ __forceinline__ int64_t take_digit(int64_t& number, int64_t base) {
  const int64_t rest = (number | base) >> 32 ? number / base : uint32_t(number) / uint32_t(base);
  const int64_t digit = number - rest * base;
  number = rest;
  return digit;
}

// A thread moves the element at its position, and pads the slot of that number if none takes it.
template <class T>
__global__ void compact_elements(const TruePositions kept, const CompactJob job, T padding) {
  int64_t line = thread_number();
  const int64_t column = take_digit(line, job.width);
  const int64_t position = take_digit(line, greater(kept.length, kept.count));
  if (line >= job.outer) return;
  const int32_t* ranks = static_cast<const int32_t*>(kept.table);
  const T* source = static_cast<const T*>(job.source) + line * kept.length * job.width + column;
  T* output = static_cast<T*>(job.output) + line * kept.count * job.width + column;
  if (position < kept.length && kept.mask[position] != 0) {
    T element = job.source == nullptr ? T(position) : source[position * job.width];
    // It stays out of range, and so is reported.
    if (job.marks_padding && padding != 0 && element == padding) ++element;
    output[(ranks[position] - 1) * job.width] = element;
  }
  const int64_t taken = kept.length == 0 ? 0 : ranks[kept.length - 1];
  if (taken <= position && position < kept.count) output[position * job.width] = padding;
}

template <class Word>
__global__ void scatter_by_mask(const TruePositions kept, const MaskedScatterJob job, int64_t words,
                                const Reporter report) {
  int64_t position = thread_number();
  const int64_t column = take_digit(position, words);
  if (position >= kept.length) return;
  const Word* from = static_cast<const Word*>(job.start) + thread_number();
  if (kept.mask[position] != 0) {
    const int64_t row = static_cast<const int32_t*>(kept.table)[position] - 1;
    if (row == job.source_rows) report(row, job.source_rows);
    if (row < job.source_rows) from = static_cast<const Word*>(job.source) + row * words + column;
  }
  Word* to = static_cast<Word*>(job.output) + thread_number();
  if (from != to) *to = *from;
}

template <class Word>
__global__ void copy_windows(const WindowJob job, int64_t words, const Reporter report) {
  int64_t line = thread_number();
  const int64_t column = take_digit(line, words);
  const int64_t step = take_digit(line, job.width);
  const int64_t window = take_digit(line, job.count);
  if (line >= job.outer) return;
  const int64_t index = job.index(job.starts[window], step);
  const int64_t row = normalize(index, job.length);
  if (row < 0) report(index, job.length);
  const Word* table = static_cast<const Word*>(job.table) + line * job.length * words;
  static_cast<Word*>(job.output)[thread_number()] = row < 0 ? Word{} : table[row * words + column];
}

// An element waits for its index and then for itself, so a thread has several on their way.
constexpr int kTakenAtOnce = 4;

template <class T>
__global__ void take_elements(const __grid_constant__ TakeJob job, int64_t threads,
                              const Reporter report) {
  const Destinations& sources = job.sources;
  const int64_t length = sources.sizes[sources.rank - 1], apart = ceil_div(length, kTakenAtOnce);
  int64_t line = thread_number();
  if (line >= threads) return;
  const int64_t column = take_digit(line, apart);
  const Destinations::Place first = sources.locate(line * length);
  int64_t indices[kTakenAtOnce];
  T values[kTakenAtOnce];
#pragma unroll
  for (int k = 0; k < kTakenAtOnce; ++k) {
    const int64_t at = lesser(column + k * apart, length - 1);
    indices[k] = sources.index[sources.advance(first, at).index_offset];
  }
#pragma unroll
  for (int k = 0; k < kTakenAtOnce; ++k) {
    const int64_t base = sources.advance(first, lesser(column + k * apart, length - 1)).base_row;
    const int64_t row = normalize(indices[k], sources.limits[0]);
    values[k] = row < 0 ? T{} : static_cast<const T*>(job.table)[base + row * sources.steps[0]];
  }
#pragma unroll
  for (int k = 0; k < kTakenAtOnce; ++k) {
    const int64_t at = column + k * apart;
    if (normalize(indices[k], sources.limits[0]) < 0) report(indices[k], sources.limits[0]);
    if (at < length) static_cast<T*>(job.output)[line * length + at] = values[k];
  }
}

template <class Word, bool kReduces>
__global__ void update_words(const __grid_constant__ UpdateJob job, int64_t words, int64_t count,
                             const Reporter report) {
  int64_t rest = thread_number();
  if (rest >= count) return;
  Word* to = static_cast<Word*>(job.output) + take_digit(rest, words);
  int64_t stride = words;
  for (int axis = job.rank - 1; axis >= 0; --axis) {
    const int64_t index = job.index(axis, take_digit(rest, job.block[axis]));
    const int64_t row = normalize(index, job.sizes[axis]);
    if (row < 0) return report(index, job.sizes[axis]);
    to += row * stride;
    stride *= job.sizes[axis];
  }
  const Word update = static_cast<const Word*>(job.updates)[thread_number()];
  if constexpr (kReduces) {
    apply(job.reduction, to, update);
  } else {
    *to = update;
  }
}

class CudaMover final : public Mover {
 public:
  bool is_capturing(Context& context) const override {
    return cuda::is_capturing(stream_of(context));
  }

  TruePositions select(Context& context, Device& device, const Bool* mask, int64_t length,
                       std::optional<int64_t> bound) const override {
    require(length <= INT32_MAX, "a mask has more than ", INT32_MAX, " elements");
    if (length == 0) return {mask, 0, bound.value_or(0), nullptr};
    int32_t* ranks = context.scratch_array<int32_t>(length);
    const auto scan = [&](void* workspace, size_t& bytes) {
      const auto flags = thrust::make_transform_iterator(mask, CountsAsOne());
      check(cub::DeviceScan::InclusiveSum(workspace, bytes, flags, ranks, int(length),
                                          stream_of(context)));
    };
    size_t bytes = 0;
    scan(nullptr, bytes);
    scan(context.scratch(bytes), bytes);
    int32_t count = 0;
    if (!bound) device.transfer(context, ranks + length - 1, &count, sizeof(count));
    return {mask, length, bound.value_or(count), ranks};
  }

  void compact(Context& context, const TruePositions& kept, const CompactJob& job) const override {
    const bool is_index = job.type == DType::i32 || job.type == DType::i64;
    visit_bits(job.type, [&](auto tag) {
      using T = decltype(tag);
      launch(compact_elements<T>, job.outer * greater(kept.length, kept.count) * job.width,
             stream_of(context), kept, job, is_index ? T(kPadding) : T(0));
    });
  }

  void masked_scatter(Context& context, const TruePositions& kept,
                      const MaskedScatterJob& job) const override {
    IndexCheck index_check(stream_of(context), job.policy.check && job.source_rows < kept.count);
    const int64_t bytes = job.width * size_of(job.type);
    const auto run = [&]<class Word>(Word) {
      const int64_t words = bytes / sizeof(Word);
      launch(scatter_by_mask<Word>, kept.length * words, stream_of(context), kept, job, words,
             index_check.reporter());
    };
    visit_word(bytes, run, job.start, job.source, job.output);
    index_check.finish();
  }

  void read_windows(Context& context, const WindowJob& job) const override {
    IndexCheck index_check(stream_of(context), job.policy.check);
    const int64_t bytes = job.inner * size_of(job.type);
    const auto run = [&]<class Word>(Word) {
      const int64_t words = bytes / sizeof(Word);
      launch(copy_windows<Word>, job.outer * job.count * job.width * words, stream_of(context), job,
             words, index_check.reporter());
    };
    visit_word(bytes, run, job.table, job.output);
    index_check.finish();
  }

  void take(Context& context, const TakeJob& job) const override {
    const int64_t length = job.sources.sizes[job.sources.rank - 1];
    const int64_t threads = job.sources.count / length * ceil_div(length, kTakenAtOnce);
    IndexCheck index_check(stream_of(context), job.policy.check);
    visit_bits(job.type, [&](auto tag) {
      launch(take_elements<decltype(tag)>, threads, stream_of(context), job, threads,
             index_check.reporter());
    });
    index_check.finish();
  }

  void update_slice(Context& context, const UpdateJob& job) const override {
    IndexCheck index_check(stream_of(context), job.policy.check);
    const int64_t positions = Shape(job.block, job.block + job.rank).count();
    const int64_t bytes = job.inner * size_of(job.type);
    const auto run = [&](auto kernel, int64_t words) {
      launch(kernel, positions * words, stream_of(context), job, words, positions * words,
             index_check.reporter());
    };
    if (job.reduction == Reduction::none) {
      const auto copy_words = [&]<class Word>(Word) {
        run(update_words<Word, false>, bytes / sizeof(Word));
      };
      visit_word(bytes, copy_words, job.updates, job.output);
    } else {
      visit_reducible(job.type,
                      [&](auto tag) { run(update_words<Wide<decltype(tag)>, true>, job.inner); });
    }
    index_check.finish();
  }
};

}  // namespace

const Mover& mover() {
  static const CudaMover kMover;
  return kMover;
}

}  // namespace ortweld::cuda

// A team of lanes owns one output row, and adds that row's messages in registers.
//
// Hub rows would hold up the grid, so the sorted messages are also cut into equal chunks. A first
// launch sums each chunk that lies within one row; owners then add those sums in their place.
#include <bit>

#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/messages.cuh"

namespace ortweld::cuda {
namespace {

constexpr int kWarpLog = 5;
// A block keeps its place until its longest row is done, so blocks are small.
constexpr int kTeamBlockThreads = 64;
// The kernels wait on memory, so it pays to hold registers down for more resident warps.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
constexpr int kMinResidentBlocks = 20;
#else
constexpr int kMinResidentBlocks = 16;
#endif
constexpr int kUnroll = 4;
// A bounded number of chunks keeps their sums' memory independent of the number of messages.
constexpr int64_t kMaxChunks = 16384, kMinChunk = 64, kMaxWithoutChunks = 512;

struct Chunks {
  int32_t length, count;
  void* sums;
  int32_t* hubs;  // for each chunk, the row that it is the first whole chunk of, or -1
};

// A team has 2^size_log lanes: 2^across_log of them side by side over a tile of the row, a pack
// each, and as many such lines as fit, which take turns at the messages.
struct Teams {
  int across_log, size_log;
  int32_t packs;
  uint32_t tiles, hub_blocks;
};

// All of a warp's lanes stay in step, whichever team they are in, so that they can shuffle.
template <class T, int kLength, bool kScaled, Reduction kReduction>
struct Lane {
  using Totals = Pack<Wide<T>, kLength>;
  using M = Message<T, kLength, kScaled>;

  const ScatterJob& job;
  int size, lines, member, line;
  uint32_t unit;  // the team's row or chunk
  int32_t column;
  bool has_columns;
  Totals totals;

  __device__ __forceinline__ Lane(const ScatterJob& job, const Teams& teams, int size_log,
                                  uint32_t block)
      : job(job),
        size(1 << size_log),
        lines(size >> teams.across_log),
        member(threadIdx.x & (size - 1)),
        line(member >> teams.across_log),
        unit(block * (kTeamBlockThreads >> size_log) + (threadIdx.x >> size_log)) {
    int32_t pack = member - (line << teams.across_log);
    if (teams.tiles > 1) {
      pack += int32_t(unit % teams.tiles) << teams.across_log;
      unit /= teams.tiles;
    }
    has_columns = pack < teams.packs;
    column = pack * kLength;
    totals = Totals::repeat(identity<Wide<T>>(reduction()));
  }

  // Reduction::none stands for the rare ones, which are told apart at run time.
  __device__ __forceinline__ Reduction reduction() const {
    return kReduction == Reduction::none ? job.reduction : kReduction;
  }

  // Each lane looks up one message, and the team then works through what its lanes found.
  __device__ __forceinline__ void add_messages(int32_t slot, int32_t end) {
    const Messages& messages = job.messages;
    const int32_t head = int32_t(M::head_of(messages, column));
    for (; __any_sync(kWholeWarp, slot < end); slot = lesser(slot + size, end)) {
      int32_t position = 0, row = -1;
      if (slot + member < end) {
        position = job.plan.position(slot + member);
        row = int32_t(source_row(messages, position, Reporter{nullptr}));
      }
      const int found = lesser(end - slot, size);
      for (int first = 0; __any_sync(kWholeWarp, first < found); first += kUnroll * lines) {
        M loaded[kUnroll] = {};
        bool present[kUnroll];
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          const int from = first + u * lines + line;
          const int32_t its_row = __shfl_sync(kWholeWarp, row, from, size);
          const int32_t its_position = kScaled ? __shfl_sync(kWholeWarp, position, from, size) : 0;
          present[u] = from < found && its_row >= 0 && has_columns;
          if (present[u]) loaded[u].load(messages, its_row, column, its_position, head);
        }
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          if (!present[u]) continue;
#pragma unroll
          for (int k = 0; k < kLength; ++k)
            totals[k] = reduce(reduction(), totals[k], loaded[u].at(k));
        }
      }
    }
  }

  __device__ __forceinline__ void add_chunks(const Chunks& chunks, int32_t chunk, int32_t end) {
    if (!has_columns) return;
#pragma unroll 4
    for (chunk += line; chunk < end; chunk += lines) {
      const Totals sums = Totals::load(chunks.sums, chunk * job.width + column);
#pragma unroll
      for (int k = 0; k < kLength; ++k) totals[k] = reduce(reduction(), totals[k], sums[k]);
    }
  }

  // Gathers the lines' totals in the first, and says whether this lane then has a result.
  __device__ __forceinline__ bool finish() {
    for (int distance = size / 2; distance * lines >= size; distance /= 2) {
#pragma unroll
      for (int k = 0; k < kLength; ++k) {
        totals[k] =
            reduce(reduction(), totals[k], __shfl_down_sync(kWholeWarp, totals[k], distance));
      }
    }
    return line == 0 && has_columns;
  }
};

template <class T, int kLength, bool kScaled, Reduction kReduction>
__global__ void sum_chunks(const __grid_constant__ ScatterJob job, Teams teams, Chunks chunks) {
  Lane<T, kLength, kScaled, kReduction> lane(job, teams, kWarpLog, blockIdx.x);
  if (lane.unit >= uint32_t(chunks.count)) return;
  const int32_t first = int32_t(lane.unit) * chunks.length, end = first + chunks.length;
  // A search with 32 probes a step, for the first row that begins after `first`.
  int64_t low = 0, span = job.plan.rows + 1;
  while (span > 1) {
    span = ceil_div(span, 32);
    const bool before = job.plan.begin(low + (lane.member + 1) * span - 1) <= first;
    low += __popc(__ballot_sync(kWholeWarp, before)) * span;
  }
  const bool whole = low > 0 && job.plan.begin(low) >= end;
  if (lane.member == 0 && lane.column == 0) {
    const bool leads = whole && job.plan.begin(low - 1) > first - chunks.length;
    chunks.hubs[lane.unit] = leads ? int32_t(low - 1) : -1;
  }
  if (!whole) return;
  lane.add_messages(first, end);
  if (lane.finish()) lane.totals.store(chunks.sums, lane.unit * job.width + lane.column);
}

template <class T, int kLength, bool kScaled, Reduction kReduction>
__global__ void __launch_bounds__(kTeamBlockThreads, kMinResidentBlocks)
    sum_rows(const __grid_constant__ ScatterJob job, Teams teams, Chunks chunks) {
  // Hubs take longest, so the first blocks do them, a warp each.
  const bool is_hub = blockIdx.x < teams.hub_blocks;
  Lane<T, kLength, kScaled, kReduction> lane(job, teams, is_hub ? kWarpLog : teams.size_log,
                                             blockIdx.x - (is_hub ? 0 : teams.hub_blocks));
  uint32_t row = lane.unit;
  if (is_hub && (row >= uint32_t(chunks.count) || int32_t(row = chunks.hubs[row]) < 0)) return;
  int32_t slot = job.plan.begin(row), end = greater(slot, job.plan.begin(row + 1));
  // The head runs up to the first whole chunk.
  int32_t stop = end;
  if (end - slot >= chunks.length) {
    const int32_t boundary = (slot + chunks.length - 1) / chunks.length * chunks.length;
    if (end - boundary >= chunks.length) stop = boundary;
  }
  if (row >= job.rows || (stop != end && !is_hub)) {
    lane.has_columns = false;
    slot = stop = end;
  }
  const int32_t count = end - slot;
  const auto offset = [&] { return int64_t(row) * int32_t(job.width) + lane.column; };

  using Stored = Pack<T, kLength>;
  if (lane.line == 0 && lane.has_columns) {
    const Stored data = job.data_is_scalar ? Stored::repeat(*static_cast<const T*>(job.data))
                                           : Stored::load(job.data, offset());
#pragma unroll
    for (int k = 0; k < kLength; ++k) lane.totals[k] = widen(data[k]);
    if (job.reset_value != nullptr) {
#pragma unroll
      for (int k = 0; k < kLength; ++k) lane.totals[k] = job.start<T>(lane.totals[k], count);
    }
  }

  while (true) {
    lane.add_messages(slot, stop);
    if (stop == end) break;
    lane.add_chunks(chunks, stop / chunks.length, end / chunks.length);
    slot = end / chunks.length * chunks.length;
    stop = end;
  }
  if (!lane.finish()) return;

  if (job.divide_by_count) {
#pragma unroll
    for (int k = 0; k < kLength; ++k)
      lane.totals[k] = round_to<T>(lane.totals[k]) / counted<T>(count);
  }
  Stored result;
#pragma unroll
  for (int k = 0; k < kLength; ++k) result[k] = narrow<T>(lane.totals[k]);
  result.store(job.output, offset());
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

__global__ void check_sources(const __grid_constant__ Messages messages, int64_t count,
                              Reporter report) {
  if (thread_number() < count) source_row(messages, thread_number(), report);
}

template <class T>
struct Launcher {
  Context& context;
  const ScatterJob& job;

  template <int kLength, bool kScaled>
  void operator()() const {
    if (job.reduction == Reduction::add) return run<kLength, kScaled, Reduction::add>();
    if constexpr (!kScaled) {
      if (job.reduction == Reduction::max) return run<kLength, kScaled, Reduction::max>();
      run<kLength, kScaled, Reduction::none>();
    }
  }

  template <int kLength, bool kScaled, Reduction kReduction>
  void run() const {
    const int32_t count = job.plan.count, packs = int32_t(job.width / kLength);
    Chunks chunks{count + 1, 0, nullptr, nullptr};
    if (count > kMaxWithoutChunks) {
      chunks.length = int32_t(greater(kMinChunk, ceil_div(count, kMaxChunks)));
      chunks.count = count / chunks.length;
      chunks.sums = context.scratch_array<Wide<T>>(chunks.count * job.width);
      chunks.hubs = context.scratch_array<int32_t>(chunks.count);
    }
    const int across_log = lesser(int(std::bit_width(uint32_t(packs - 1))), kWarpLog);
    // Short rows would leave most lines of a large team idle.
    const int size_log = greater(across_log, count > 32 * job.rows ? kWarpLog : 3);
    const int64_t tiles = ceil_div(packs, 32);
    require(is_plannable(0, job.rows * tiles), "the output is too large");
    const int64_t hub_blocks = ceil_div(chunks.count * tiles << kWarpLog, kTeamBlockThreads);
    const Teams teams{across_log, size_log, packs, uint32_t(tiles), uint32_t(hub_blocks)};
    const auto start = [&](auto kernel, int64_t threads) {
      launch<kTeamBlockThreads>(kernel, threads, stream_of(context), job, teams, chunks);
    };
    start(sum_chunks<T, kLength, kScaled, kReduction>, hub_blocks * kTeamBlockThreads);
    start(sum_rows<T, kLength, kScaled, kReduction>,
          hub_blocks * kTeamBlockThreads + (job.rows * tiles << size_log));
  }
};

}  // namespace

void scatter_planned(Context& context, const ScatterJob& job) {
  if (job.width == 0) return;
  // A launch of its own, so that the host need not wait for the sums.
  IndexCheck index_check(stream_of(context), job.policy.check && job.messages.index.data,
                         job.policy.skips_padding);
  if (index_check.reporter().findings != nullptr) {
    launch(check_sources, job.plan.count, stream_of(context), job.messages, job.plan.count,
           index_check.reporter());
    index_check.mark_end();
  }
  require(is_plannable(job.width, job.messages.source_rows),
          "the source has too many rows or columns");
  visit_reducible(job.type, [&](auto tag) {
    using T = decltype(tag);
    if (job.reduction == Reduction::mean) {
      return launch(mean_rows<T>, job.rows * job.width, stream_of(context), job);
    }
    visit_access<T>(job, Launcher<T>{context, job});
  });
  index_check.finish();
}

}  // namespace ortweld::cuda

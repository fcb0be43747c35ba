// Launches a rendered stage.
#include "cuda/stage_executable.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "cuda/compiler.h"
#include "cuda/index_check.h"
#include "cuda/teams.h"
#include "render/stage.h"

namespace ortweld::cuda {
namespace {

template <class T>
void append(std::vector<int64_t>& words, std::span<const T> items) {
  static_assert(sizeof(T) % sizeof(int64_t) == 0);
  const size_t end = words.size();
  words.resize(end + greater<size_t>(items.size(), 1) * sizeof(T) / sizeof(int64_t));
  if (!items.empty()) memcpy(&words[end], items.data(), items.size_bytes());
}

// A stage, compiled for one alignment.
class Kernels {
 public:
  Kernels(const Stage& stage, Alignment alignment)
      : rendered_(render(stage, alignment)), is_planned_(stage.walk != kInOrder) {
    const cudaLibrary_t library = compile_source(std::exchange(rendered_.source, {}));
    const RelaxedCapture relaxed;
    check(cudaLibraryGetKernel(&main_, library, is_planned_ ? kRowsKernel : kInOrderKernel));
    if (is_planned_) check(cudaLibraryGetKernel(&chunks_, library, kChunksKernel));
  }

  void run(Context& context, const StageJob& job, Reporter report) const {
    StageHeader header{.count = job.count, .report = report};
    const int line = lesser(rendered_.lanes, kWarp), warps = rendered_.lanes / line;
    if (!is_planned_) {
      // A warp looks up 32 positions at once, but takes fewer if that would leave the GPU idle.
      constexpr int64_t kEnoughWarps = 1 << 15;
      const int64_t least = kWarp / line * rendered_.unroll;
      const int64_t share = int64_t(std::bit_floor(uint64_t(job.count * warps / kEnoughWarps)));
      header.positions_per_warp = int32_t(std::clamp<int64_t>(share, least, kWarp));
      const int64_t threads = ceil_div(job.count, header.positions_per_warp) * warps * kWarp;
      return launch(context, main_, ceil_div(threads, kInOrderBlockThreads), header, job);
    }
    require(is_plannable(0, job.rows * warps), "the output is too large");
    header.rows = int32_t(job.rows);
    header.plan = job.plan;
    header.chunks =
        make_chunks(context, job.plan.count, rendered_.totals * rendered_.lanes * kTotalBytes);
    header.team_log = team_log(std::countr_zero(unsigned(line)), job.count, job.rows);
    header.hub_blocks = uint32_t(ceil_div(header.chunks.count * warps * kWarp, kTeamBlockThreads));
    const int64_t row_blocks =
        ceil_div((job.rows + 1) * warps << header.team_log, kTeamBlockThreads);
    launch(context, chunks_, header.hub_blocks, header, job);
    launch(context, main_, header.hub_blocks + row_blocks, header, job);
  }

 private:
  void launch(Context& context, const void* kernel, int64_t blocks, const StageHeader& header,
              const StageJob& job) const {
    if (blocks == 0) return;
    require(blocks <= INT32_MAX, "the tensor is too large for one launch");
    std::vector<int64_t> words;
    append(words, std::span(&header, 1));
    append(words, job.indices);
    append(words, job.sources);
    append(words, job.targets);
    void* arguments[] = {words.data()};
    const dim3 block(is_planned_ ? kTeamBlockThreads : kInOrderBlockThreads);
    check(
        cudaLaunchKernel(kernel, dim3(unsigned(blocks)), block, arguments, 0, stream_of(context)));
  }

  RenderedStage rendered_;
  bool is_planned_;
  cudaKernel_t main_ = nullptr, chunks_ = nullptr;
};

bool moves_in_packs(const StageJob& job) {
  const auto fits_source = [](const RowSource& source) { return is_aligned(source.data); };
  const auto fits_target = [](const RowTarget& target) {
    return is_aligned(target.data) && (target.start_is_scalar || is_aligned(target.start));
  };
  return std::ranges::all_of(job.sources, fits_source) &&
         std::ranges::all_of(job.targets, fits_target);
}

class CompiledStage : public StageExecutable {
 public:
  explicit CompiledStage(const Stage& stage) : stage_(stage), packed_(stage, Alignment::packs) {}

  void run(Context& context, const StageJob& job) const override {
    const Kernels& kernels = moves_in_packs(job) ? packed_ : unpacked();
    IndexCheck index_check(stream_of(context), job.policy.check && !job.unchecked.empty());
    kernels.run(context, job, index_check.reporter());
    index_check.finish();
  }

 private:
  // Only memory that a caller has bound can be misaligned.
  const Kernels& unpacked() const {
    const std::lock_guard lock(mutex_);
    if (!unpacked_) unpacked_.emplace(stage_, Alignment::elements);
    return *unpacked_;
  }

  Stage stage_;
  Kernels packed_;
  mutable std::mutex mutex_;
  mutable std::optional<Kernels> unpacked_;
};

}  // namespace

std::unique_ptr<const StageExecutable> compile(const Stage& stage) {
  return std::make_unique<CompiledStage>(stage);
}

}  // namespace ortweld::cuda

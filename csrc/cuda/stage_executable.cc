// Launches a rendered stage.
#include "cuda/stage_executable.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <utility>

#include "cuda/compiler.h"
#include "cuda/kernels.h"
#include "cuda/rows_abi.h"
#include "render/stage.h"

namespace ortweld::cuda {
namespace {

// Enough warps to fill a large GPU several times over.
constexpr int64_t kInOrderWarps = 1 << 15, kPlannedWarps = 1 << 14;
constexpr int kMinRun = 8;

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
    check(cudaLibraryGetKernel(&walk_, library, is_planned_ ? kPlanKernel : kInOrderKernel));
    if (is_planned_) check(cudaLibraryGetKernel(&join_, library, kJoinKernel));
  }

  void run(Context& context, const StageJob& job) const {
    IndexCheck index_check(stream_of(context), job.policy.check && !job.unchecked.empty());
    StageHeader header{job.count, index_check.reporter(), 0, int32_t(job.rows), job.plan};
    const int64_t share = ceil_div(job.count * warps_, is_planned_ ? kPlannedWarps : kInOrderWarps);
    if (is_planned_) {
      if (*job.owner_cache == nullptr) *job.owner_cache = find_owners(context, job.plan);
      header.owners = *job.owner_cache;
      header.runs = make_runs(context, job.count, share);
      const int64_t teams = ceil_div(header.runs.count, lines_);
      launch(context, walk_, teams + ceil_div(job.rows, kWarp), header, job);
      index_check.mark_end();
      launch(context, join_, teams, header, job);
    } else {
      const int64_t positions = int64_t(std::bit_floor(uint64_t(share)));
      header.positions_per_warp =
          int32_t(std::clamp<int64_t>(positions, lines_ * rendered_.unroll, kWarp));
      launch(context, walk_, ceil_div(job.count, header.positions_per_warp), header, job);
    }
    index_check.finish();
  }

 private:
  // A bounded number of runs keeps their memory independent of the number of positions.
  Runs make_runs(Context& context, int64_t positions, int64_t share) const {
    const int64_t step = greater(kWarp / lines_, kMinRun);
    const int64_t length = greater<int64_t>(ceil_div(share, lines_ * step), 1) * step;
    const int64_t count = ceil_div(positions, length);
    return {int32_t(length), int32_t(count),
            context.scratch(2 * count * rendered_.lanes * rendered_.partial_bytes),
            context.scratch_array<int32_t>(count)};
  }

  void launch(Context& context, const void* kernel, int64_t teams, const StageHeader& header,
              const StageJob& job) const {
    const int64_t blocks = ceil_div(teams * warps_ * kWarp, kStageThreads);
    if (blocks == 0) return;
    require(blocks <= INT32_MAX, "the tensor is too large for one launch");
    std::vector<int64_t> words;
    append(words, std::span(&header, 1));
    append(words, job.indices);
    append(words, job.sources);
    append(words, job.targets);
    void* arguments[] = {words.data()};
    const dim3 block(kStageThreads);
    check(
        cudaLaunchKernel(kernel, dim3(unsigned(blocks)), block, arguments, 0, stream_of(context)));
  }

  RenderedStage rendered_;
  bool is_planned_;
  int lines_ = greater(kWarp / rendered_.lanes, 1);  // in a warp
  int warps_ = greater(rendered_.lanes / kWarp, 1);  // in a team
  cudaKernel_t walk_ = nullptr, join_ = nullptr;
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
    kernels.run(context, job);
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

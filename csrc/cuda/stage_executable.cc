// Launches a rendered stage.
#include "cuda/stage_executable.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "cuda/compiler.h"
#include "cuda/kernels.h"
#include "cuda/rows_abi.h"
#include "render/stage.h"

namespace ortweld::cuda {
namespace {

// Enough warps to fill a large GPU several times over.
constexpr int64_t kInOrderWarps = 1 << 15, kPlannedWarps = 1 << 14;
constexpr int kMinRun = 8;
// Each warp takes its positions one after another, so fewer would leave the GPU waiting.
constexpr int64_t kLeastPlannedWarps = 1 << 11;
constexpr int kPackedBytesPerWarp = 16 * kWarp;

template <class T>
void append(std::vector<int64_t>& words, std::span<const T> items) {
  static_assert(sizeof(T) % sizeof(int64_t) == 0);
  const size_t end = words.size();
  words.resize(end + greater<size_t>(items.size(), 1) * sizeof(T) / sizeof(int64_t));
  if (!items.empty()) memcpy(&words[end], items.data(), items.size_bytes());
}

// A stage, compiled as one variant.
class Kernels {
 public:
  Kernels(RenderedStage rendered, bool is_planned, bool allows_tf32, int reserve)
      : rendered_(std::move(rendered)),
        is_planned_(is_planned),
        compilation_(
            start_compiling((allows_tf32 ? "" : kWithoutTf32) + std::move(rendered_.source),
                            current_capability(), reserve)) {}

  // It comes before the first run.
  void load() {
    if (is_loaded_) return;
    const cudaLibrary_t library = load_library(compilation_);
    check(cudaLibraryGetKernel(&walk_, library, kWalkKernel));
    if (is_planned_) check(cudaLibraryGetKernel(&join_, library, kJoinKernel));
    if (rendered_.overflow_bytes > 0) check(cudaLibraryGetKernel(&pack_, library, kPackKernel));
    if (rendered_.has_products) make_room_for_matrices();
    is_loaded_ = true;
  }

  void run(Context& context, const StageJob& job) const {
    const bool has_indices = !job.unchecked.empty() || job.computes_indices;
    IndexCheck index_check(stream_of(context), job.policy.check && has_indices,
                           job.policy.skips_padding);
    StageHeader header{job.count,         job.iterations, index_check.reporter(), 0, 0,
                       int32_t(job.rows), job.plan};
    if (pack_ != nullptr) {
      header.overflow = context.scratch_array<char>(rendered_.overflow_bytes);
      launch(context, pack_, ceil_div(rendered_.overflow_bytes, kPackedBytesPerWarp), header, job);
    }
    const int64_t share = ceil_div(job.count * warps_, wanted_warps());
    if (is_planned_) {
      if (*job.owner_cache == nullptr) *job.owner_cache = find_owners(context, job.plan);
      header.owners = *job.owner_cache;
      header.runs = make_runs(context, job.count, share);
      const int64_t groups = ceil_div(header.runs.count, sub_warps_);
      launch(context, walk_, groups, header, job);
      index_check.mark_end();
      launch(context, join_, groups + ceil_div(job.rows, kWarp), header, job);
    } else if (!job.motions.empty()) {
      launch(context, walk_, ceil_div(job.count, sub_warps_), header, job);
    } else {
      // With products the blocks stay, and the smallest pieces share the work out best.
      const int64_t positions = rendered_.has_products ? 1 : std::bit_floor(uint64_t(share));
      header.positions_per_warp =
          int32_t(std::clamp<int64_t>(positions, sub_warps_ * rendered_.positions, kWarp));
      launch(context, walk_, ceil_div(job.count, header.positions_per_warp), header, job);
    }
    index_check.finish();
  }

 private:
  void make_room_for_matrices() {
    check(cudaFuncSetAttribute(walk_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               rendered_.shared_bytes));
    int per_processor;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_processor,
                                                        static_cast<const void*>(walk_),
                                                        rendered_.threads, rendered_.shared_bytes));
    resident_blocks_ = greater(per_processor, 1) * device_attribute(cudaDevAttrMultiProcessorCount);
  }

  int64_t wanted_warps() const {
    if (rendered_.has_products) return resident_blocks_ * rendered_.threads / kWarp;
    return is_planned_ ? kPlannedWarps : kInOrderWarps;
  }

  // A bounded number of runs keeps their memory independent of the number of positions.
  Runs make_runs(Context& context, int64_t positions, int64_t share) const {
    int64_t step = greater(kWarp / sub_warps_, kMinRun);
    while (step > kMinRun && positions * warps_ < kLeastPlannedWarps * sub_warps_ * step) step /= 2;
    const int64_t length = greater<int64_t>(ceil_div(share, sub_warps_ * step), 1) * step;
    const int64_t count = ceil_div(positions, length);
    return {int32_t(length), int32_t(count), context.scratch(2 * count * rendered_.partial_bytes),
            context.scratch_array<int32_t>(count)};
  }

  void launch(Context& context, const void* kernel, int64_t groups, StageHeader header,
              const StageJob& job) const {
    const bool has_products = rendered_.has_products && kernel == walk_;
    int64_t blocks = has_products ? groups : ceil_div(groups * warps_ * kWarp, rendered_.threads);
    if (blocks == 0) return;
    require(blocks <= INT32_MAX, "the tensor is too large for one launch");
    if (has_products) {
      header.warps = int32_t(groups);
      blocks = lesser<int64_t>(blocks, resident_blocks_);
    }
    std::vector<int64_t> words;
    append<StageHeader>(words, {&header, 1});
    append(words, job.indices);
    append(words, job.sources);
    append(words, job.targets);
    append(words, job.images);
    append(words, job.motions);
    void* arguments[] = {words.data()};
    const dim3 grid(unsigned(blocks), kernel == join_ ? rendered_.totals : 1);
    check(cudaLaunchKernel(kernel, grid, dim3(rendered_.threads), arguments,
                           has_products ? rendered_.shared_bytes : 0, stream_of(context)));
  }

  RenderedStage rendered_;
  bool is_planned_;
  std::shared_ptr<Compilation> compilation_;
  bool is_loaded_ = false;
  int sub_warps_ = greater(kWarp / rendered_.lanes, 1);  // in a warp
  int warps_ = greater(rendered_.lanes / kWarp, 1);      // in a group
  int resident_blocks_ = 0;                              // with products: all that the GPU holds
  cudaKernel_t walk_ = nullptr, join_ = nullptr, pack_ = nullptr;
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
  explicit CompiledStage(const Stage& stage) : stage_(stage) {
    const auto needs_plan = [](const Store& store) { return store.scatter.needs_owner(); };
    const bool is_optional =
        stage.walk != kInOrder && std::ranges::none_of(stage.body.stores, needs_plan);
    prepare(Alignment::packs, is_optional ? kForPlans : 0);
  }

  void run(Context& context, const StageJob& job) const override {
    const Alignment alignment = moves_in_packs(job) ? Alignment::packs : Alignment::elements;
    loaded_kernels(alignment, context).run(context, job);
  }

 private:
  // The kernels with TF32, and those without if they differ.
  void prepare(Alignment alignment, int reserve) const {
    const RenderedStage rendered =
        render(stage_, {alignment, device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)});
    const bool is_planned = stage_.walk != kInOrder;
    std::vector<Kernels> both{{rendered, is_planned, true, reserve}};
    if (rendered.has_products)
      both.emplace_back(rendered, is_planned, false, reserve | kForExactProducts);
    kernels_[alignment] = std::move(both);
  }

  const Kernels& loaded_kernels(Alignment alignment, Context& context) const {
    const std::lock_guard lock(mutex_);
    // Only memory that a caller has bound can be misaligned.
    if (!kernels_.contains(alignment)) prepare(alignment, 0);
    std::vector<Kernels>& both = kernels_[alignment];
    Kernels& found = both.size() == 1 || context.allows_tf32() ? both[0] : both[1];
    found.load();
    return found;
  }

  Stage stage_;
  mutable std::mutex mutex_;
  mutable std::map<Alignment, std::vector<Kernels>> kernels_;
};

}  // namespace

std::unique_ptr<const StageExecutable> compile(const Stage& stage) {
  return std::make_unique<CompiledStage>(stage);
}

}  // namespace ortweld::cuda

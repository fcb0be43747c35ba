// Launches a rendered selection.
#include <algorithm>
#include <cub/device/device_scan.cuh>
#include <mutex>

#include "cuda/compiler.h"
#include "cuda/selection.h"
#include "render/selection.h"

namespace ortweld::cuda {
namespace {

// The kernels for one size of tile.
class TiledSelection {
 public:
  TiledSelection(const Selection& selection, SelectionTile tile, Device& device, int reserve)
      : count_(selection.count),
        tile_(tile),
        device_(device),
        compilation_(start_compiling(render(selection, tile), current_capability(), reserve)) {}

  void run(Context& context, const SelectionJob& job) const {
    // Each run fills a list of its own, which a short one would not repay.
    constexpr int64_t kSegmentUnit = 512;
    load();
    require(job.space.rank() <= kMaxRank, "selecting in more than ", kMaxRank,
            " dimensions is not supported on CUDA");
    SelectionHeader header{{job.space.count(), job.space.rank()}, job.rows(), job.columns()};
    std::ranges::copy(job.space, header.space.sizes);
    header.segment_length =
        job.segment_length(tile_.rows, wanted_threads_ / tile_.threads(), kSegmentUnit);
    header.segments = ceil_div(job.columns(), header.segment_length);
    const int64_t rows = job.batches() * job.rows();
    const int64_t runs = rows * header.segments;
    int64_t blocks = job.batches() * ceil_div(job.rows(), tile_.rows) * header.segments;
    if (count_ > 0) {
      header.values = job.values;
      header.indices = job.indices;
      if (header.segments > 1) header.run_ranks = context.scratch_array<Rank>(runs * count_);
      launch_kernel(context, 0, blocks, header, job);
      if (header.segments > 1)
        launch_kernel(context, 1, ceil_div(rows * 32, tile_.threads()), header, job);
      return;
    }
    if (job.columns() <= kThreadColumns) blocks = ceil_div(rows, tile_.threads());
    header.run_starts = context.scratch_array<int64_t>(runs + 1);
    launch_kernel(context, 0, blocks, header, job);
    header.total = add_up(context, header.run_starts, runs);
    header.indices = job.allocate(header.total);
    if (header.total > 0) launch_kernel(context, 1, blocks, header, job);
  }

 private:
  void load() const {
    const std::lock_guard lock(mutex_);
    if (kernels_[1] != nullptr) return;
    const cudaLibrary_t library = load_library(compilation_);
    for (int k : {0, 1}) check(cudaLibraryGetKernel(&kernels_[k], library, kSelectionKernels[k]));
  }

  // Turns counts into starts, and waits for their total, which it leaves after them.
  int64_t add_up(Context& context, int64_t* counts, int64_t runs) const {
    const cudaStream_t stream = stream_of(context);
    size_t bytes = 0;
    check(cudaMemsetAsync(counts + runs, 0, sizeof(int64_t), stream));
    check(cub::DeviceScan::ExclusiveSum(nullptr, bytes, counts, counts, runs + 1, stream));
    void* workspace = context.scratch(bytes);
    check(cub::DeviceScan::ExclusiveSum(workspace, bytes, counts, counts, runs + 1, stream));
    int64_t total;
    device_.transfer(context, counts + runs, &total, sizeof(total));
    return total;
  }

  void launch_kernel(Context& context, int number, int64_t blocks, const SelectionHeader& header,
                     const SelectionJob& job) const {
    require(blocks <= INT32_MAX, "the tensor is too large for one launch");
    struct {
      SelectionHeader header;
      Matrices operands[kMaxInputs + 1];
    } all{header};
    std::ranges::copy(job.operands, all.operands);
    void* arguments[] = {&all};
    check(cudaLaunchKernel(kernels_[number], dim3(unsigned(blocks)), dim3(tile_.threads()),
                           arguments, 0, stream_of(context)));
  }

  int count_;
  SelectionTile tile_;
  Device& device_;
  int64_t wanted_threads_ = 512 * device_attribute(cudaDevAttrMultiProcessorCount);
  std::shared_ptr<Compilation> compilation_;
  mutable std::mutex mutex_;
  mutable cudaKernel_t kernels_[2] = {};
};

class RenderedSelection final : public SelectionExecutable {
 public:
  RenderedSelection(const Selection& selection, Device& device)
      : large_(selection, kLargeTile, device, 0),
        small_(selection, kSmallTile, device, kForSmallTiles) {}

  // A large tile that is mostly empty leaves most of its block idle.
  void run(Context& context, const SelectionJob& job) const override {
    const int tiles_across = job.rows() <= kLargeTile.rows / 2 ? 2 : 1;
    (job.columns() <= tiles_across * kSmallTile.columns ? small_ : large_).run(context, job);
  }

 private:
  TiledSelection large_, small_;
};

}  // namespace

std::unique_ptr<const SelectionExecutable> compile(const Selection& selection, Device& device) {
  return std::make_unique<RenderedSelection>(selection, device);
}

}  // namespace ortweld::cuda

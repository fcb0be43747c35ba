#include "cuda/cuda_device.h"

#include "cuda/blas.h"
#include "cuda/branch.h"
#include "cuda/executable.h"
#include "cuda/grouped_products.h"
#include "cuda/interpreter.h"
#include "cuda/kernels.h"
#include "cuda/nested_executable.h"
#include "cuda/selection.h"
#include "cuda/stage_executable.h"
#include "nvrtc/nvrtc.h"
#include "render/stage.h"

namespace ortweld::cuda {
namespace {

// Sorting costs 50 to 100 us before it moves a byte, but then runs at the speed of memory whatever
// the contention. The thresholds are where benchmarks/scatter.py shows the two ways cross.
bool prefers_plan(const Workload& work) {
  if (work.reduction == Reduction::none) return false;
  if (work.has_plan || (work.deterministic && is_floating(work.type))) return true;
  if (!is_plannable(work.count, work.rows)) return false;
  const bool adds = work.reduction == Reduction::add;
  const bool has_vector_atomics = adds && work.type == DType::f32 && work.width % 4 == 0;
  const bool large = work.width >= 32 &&
                     work.count >= ceil_div(has_vector_atomics ? 1 << 26 : 1 << 24, work.width);
  const bool contended = work.count / greater<int64_t>(work.rows, 1) >= (adds ? 1 << 12 : 1 << 8);
  return large || contended;
}

void require_no_capture(cudaStream_t stream) {
  require(!is_capturing(stream),
          "this run has to wait for the host, which CUDA graph capture forbids");
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int id) : id_(id) {}

  // The GPU stays current afterwards, as it does after any call of ORT's built-in provider. The
  // relaxed mode lets this thread allocate and wait without spoiling a capture, its own or
  // another's.
  void enter(const std::function<void()>& work) override {
    if (current_device() != id_) check(cudaSetDevice(id_));
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    check(cudaThreadExchangeStreamCaptureMode(&mode));
    run_then(work, [&] { check(cudaThreadExchangeStreamCaptureMode(&mode)); });
  }

  // ORT would keep what it has captured so far, and replay that part alone in all later runs. A
  // wait spoils the capture.
  void abandon(Context& context) override {
    const cudaStream_t stream = stream_of(context);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaStreamIsCapturing(stream, &status);
    if (status == cudaStreamCaptureStatusActive) cudaStreamSynchronize(stream);
    cudaGetLastError();
  }

  void copy(Context& context, DType type, const void* source, const Layout& layout,
            void* target) override {
    cuda::copy(stream_of(context), type, source, layout, target);
  }

  // A scan would cost a wait. The atomic kernel finds repeats as it goes.
  bool repeats_along_rows(Context&, IndexArray, int64_t, int64_t) override { return false; }

  bool prefers_plan(const Workload& work) override { return cuda::prefers_plan(work); }

  void group(Context& context, const Destinations& destinations, int64_t rows, IndexPolicy policy,
             int32_t* offsets, int32_t* order) override {
    cuda::group(context, destinations, rows, policy, was_sorted_, offsets, order);
  }

  void scatter(Context& context, const ScatterJob& job) override {
    if (job.needs_owner() || prefers_plan(job.workload())) return scatter_with_plan(context, job);
    IndexCheck index_check(stream_of(context), job.policy.check, job.policy.skips_padding);
    scatter_atomic(context, job, index_check);
    index_check.finish();
  }

  void number_rows(Context& context, const NumberingJob& job) override {
    cuda::number_rows(stream_of(context), job);
  }

  const Mover& mover() override { return cuda::mover(); }
  const void* zeros() override { return cuda::zeros(); }

  int64_t launch_cost() const override { return 1 << 28; }
  std::shared_ptr<const Executable> compile(const Program& program) override {
    return cuda::compile(program, backlog_);
  }

  std::unique_ptr<const StageExecutable> compile(const Stage& stage) override {
    if (!has_nvrtc() || is_too_wide(stage)) {
      if (auto interpreted = interpret(stage, *this)) return interpreted;
    }
    return cuda::compile(stage);
  }

  std::unique_ptr<const SelectionExecutable> compile(const Selection& selection) override {
    return cuda::compile(selection, *this);
  }

  std::unique_ptr<NestedExecutable> compile(Branches branches) override {
    return cuda::compile(std::move(branches), *this);
  }

  int64_t prepare_matmul() override { return cuda::prepare_matmul(); }
  void matmul(Context& context, const MatMulJob& job) override { cuda::matmul(context, job); }
  void multiply_groups(Context& context, const GroupedProduct& product) override {
    cuda::multiply_groups(context, *this, product);
  }

  void transfer(Context& context, const void* source, void* target, int64_t bytes) override {
    const cudaStream_t stream = stream_of(context);
    require_no_capture(stream);
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream));
    check(cudaStreamSynchronize(stream));
  }

  bool read(Context& context, const Bool* flag) override {
    const cudaStream_t stream = stream_of(context);
    require_no_capture(stream);
    return read_flag(stream, flag);
  }

  // ORT makes an ordinary run before it captures one. That run loads the kernels of both sides, so
  // that the capture has none to wait for.
  void branch(Context& context, const BranchJob& job) override {
    backlog_.load_all();
    if (is_capturing(stream_of(context))) return capture_branch(context, context, job);
    job.run_side(context, read(context, job.predicate));
  }

 private:
  void scatter_with_plan(Context& context, ScatterJob job) {
    if (job.plan.offsets == nullptr) {
      job.plan = make_plan(context, *this, job.destinations, job.rows, job.policy);
    }
    scatter_planned(context, job);
  }

  const int id_;
  Backlog backlog_;
  std::atomic<bool> was_sorted_ = true;
};

}  // namespace

std::shared_ptr<Device> make_device(int id) { return std::make_shared<CudaDevice>(id); }

}  // namespace ortweld::cuda

#include "cpu/cpu_device.h"

#include <algorithm>

#include "core/live_objects.h"
#include "cpu/grouped_products.h"
#include "cpu/indices.h"
#include "cpu/interpreter/flat_schedule.h"
#include "cpu/interpreter/row_schedule.h"
#include "cpu/moves.h"
#include "cpu/nested_executable.h"
#include "cpu/scatter.h"
#include "cpu/selection.h"
#include "cpu/strided.h"
#include "cpu/terms.h"

namespace ortweld::cpu {
namespace {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(Bf16Choice bf16) : bf16_(bf16) {}

  bool is_shared() const override { return true; }

  void copy(Context& context, DType type, const void* source, const Layout& layout,
            void* target) override {
    parallel_ranges(context, layout.sizes.count(), 1 << 16, [&](Range range) {
      copy_strided(type, source, layout.sizes, layout.strides[0], range,
                   static_cast<char*>(target) + range.begin * size_of(type));
    });
  }

  bool repeats_along_rows(Context& context, IndexArray index, int64_t rows,
                          int64_t width) override {
    return cpu::repeats_along_rows(context, index, rows, width);
  }

  bool prefers_plan(const Workload& work) override { return cpu::prefers_plan(work); }

  void group(Context& context, const Destinations& destinations, int64_t rows, IndexPolicy policy,
             int32_t* offsets, int32_t* order) override {
    if (policy.skips_bad && normalize(destinations.index[0], rows) < 0) {
      std::fill_n(offsets, rows + 1, 0);
      order[0] = 0;
      return;
    }
    cpu::group(context, destinations, rows, offsets, order);
  }

  void scatter(Context& context, const ScatterJob& job) override {
    cpu::scatter(context, *this, job);
  }

  void number_rows(Context& context, const NumberingJob& job) override {
    check_indices(context, job.index, job.is_shared ? job.entries : job.count, job.length);
    parallel_ranges(context, job.count, 1 << 16, [&](Range range) {
      for (int64_t k = range.begin; k < range.end;) {
        const int64_t batch = k / job.entries;
        const int64_t end = lesser(range.end, (batch + 1) * job.entries);
        const int64_t skipped = job.skipped(batch);
        for (; k < end; ++k) job.rows[k] = job.row(batch, job.index[k - skipped]);
      }
    });
  }

  const Mover& mover() override { return cpu::mover(); }

  const void* zeros() override {
    static constexpr uint64_t kZeros = 0;
    return &kZeros;
  }

  int64_t launch_cost() const override { return 1 << 16; }
  std::shared_ptr<const Executable> compile(const Program& program) override {
    return cpu::compile(program);
  }

  std::unique_ptr<const StageExecutable> compile(const Stage& stage) override {
    return cpu::compile(stage, bf16_);
  }

  std::unique_ptr<const SelectionExecutable> compile(const Selection& selection) override {
    return cpu::compile(selection);
  }

  std::unique_ptr<NestedExecutable> compile(Branches branches) override {
    return cpu::compile(std::move(branches), *this);
  }

  ShortDistances short_distances() const override { return ShortDistances::as_product; }

  bool computes_terms() const override { return true; }
  void compute(Context& context, MatrixTerm term, int64_t batches,
               const Placement& target) override {
    cpu::compute(context, std::move(term), batches, target, bf16_);
  }

  void multiply_groups(Context& context, const GroupedProduct& product) override {
    cpu::multiply_groups(context, *this, product, bf16_);
  }

  void transfer(Context&, const void* source, void* target, int64_t bytes) override {
    memcpy(target, source, bytes);
  }

 private:
  Bf16Choice bf16_;
};

}  // namespace

std::shared_ptr<Device> shared_device() {
  simd();  // a bad ORTWELD_CPU_ISA fails the load, not the first run
  const Bf16Choice choice;
  return LiveObjects<Bf16Choice, Device>::find_or_make(
      choice, [&] { return std::make_shared<CpuDevice>(choice); });
}

}  // namespace ortweld::cpu

// What the ops need from a processor. csrc/cpu and csrc/cuda each implement it.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "core/branches.h"
#include "core/program.h"
#include "core/scatter_job.h"
#include "core/stage.h"
#include "core/term.h"

namespace ortweld {

class Mover;

// The resources of one run of one node.
class Context {
 public:
  virtual ~Context() = default;

  // Device memory that lasts until the node's work is done.
  virtual void* scratch(int64_t bytes) = 0;

  // Runs task(0) to task(count - 1) on the session's threads.
  virtual void parallel_for(int64_t count, const std::function<void(int64_t)>& task) = 0;

  virtual void* cuda_stream() = 0;
  virtual bool allows_tf32() = 0;
  virtual ProviderOptions provider_options() { return {}; }

  template <class T>
  T* scratch_array(int64_t count) {
    return static_cast<T*>(scratch(count * int64_t(sizeof(T))));
  }
};

// One run of a program whose outputs all have one shape.
struct Launch {
  std::span<const Tensor> inputs;
  std::span<const Tensor> outputs;
  std::span<const Shape> reductions;

  const Shape& space(size_t pass) const {
    return pass < reductions.size() ? reductions[pass] : outputs[0].shape;
  }

  // How a pass reads the inputs at these positions.
  Layout layout(size_t pass, std::span<const int> positions) const {
    const int64_t count = space(pass).count();
    Layout flat{{count}, {}};
    for (int position : positions) {
      const int64_t size = inputs[position].shape.count();
      if (size == count || size == 1) flat.strides.push_back({size != 1});
    }
    if (flat.strides.size() == positions.size()) return flat;
    std::vector<const Shape*> shapes;
    for (int position : positions) shapes.push_back(&inputs[position].shape);
    return broadcast_layout(space(pass), shapes);
  }
};

class Executable {
 public:
  explicit Executable(Program program) : program(std::move(program)) {}
  virtual ~Executable() = default;
  virtual void run(Context& context, const Launch& launch) const = 0;

  const Program program;
};

// An index, and the number of rows that it chooses among.
struct IndexRange {
  RowIndex index;
  int64_t rows;
};

// One run of a stage. The first three spans are parallel to the stage's lists.
struct StageJob {
  std::span<const RowIndex> indices;
  std::span<const RowSource> sources;
  std::span<const RowTarget> targets;  // without a plan, scatters' targets already hold their start
  int64_t count;
  Plan plan;
  const int32_t** owner_cache;  // for the device, shared by the stages that follow this plan
  RowIndex owners;              // the index that the plan is of
  int64_t rows;                 // of the targets that the plan serves
  std::span<const IndexRange> unchecked;  // what no earlier stage has checked
  IndexPolicy policy;
  std::span<const Images> images;  // parallel to the body's
  bool computes_indices = false;
  int64_t iterations = 1;
  std::span<const Motion> motions = {};  // in a scan: of each source, and then of each target
};

// For an index [B,E] of the middle axis of [B,N,C]: which of the B*N rows each entry names.
struct NumberingJob {
  IndexArray index;
  int64_t count, entries, length;  // B*E, E and N
  bool is_shared;                  // the index has only the E entries, for all of B
  IndexPolicy policy;
  int32_t* rows;

  // By how much a position of this batch lies past its entry of the index.
  ORTWELD_INLINE int64_t skipped(int64_t batch) const { return is_shared ? batch * entries : 0; }

  // An entry that is out of range stays so.
  ORTWELD_INLINE int32_t row(int64_t batch, int64_t entry) const {
    const int64_t within = normalize(entry, length);
    return within < 0 ? INT32_MAX : int32_t(batch * length + within);
  }
};

struct Selection;
class SelectionExecutable;

class StageExecutable {
 public:
  virtual ~StageExecutable() = default;
  virtual void run(Context& context, const StageJob& job) const = 0;
};

// output[m, n] = a[m, k] x b[k, n], accumulated and stored in float32.
struct MatMulJob {
  DType type;
  int64_t m, n, k;
  bool transpose_b;
  const void* a;
  const void* b;
  float* output;
  void* workspace;  // as large as Device::prepare_matmul asks
};

struct GroupedProduct;

// How a selection finds the squared distances between points of few coordinates.
enum class ShortDistances { unrolled, as_product };

struct BranchJob {
  const Bool* predicate;
  // Issues one side's work. It asks its context for no scratch memory.
  std::function<void(Context&, bool)> run_side;
};

// A node has one device object, which serves concurrent runs.
class Device {
 public:
  virtual ~Device() = default;

  // Whether other nodes have this same object, so that they can share what it compiles.
  virtual bool is_shared() const { return false; }

  // Sets the thread up for this device during `work`, which loads or runs a node.
  virtual void enter(const std::function<void()>& work) { work(); }

  // Called after a run has failed.
  virtual void abandon(Context&) {}

  // Fills `target` densely from `source`, read through a layout with one operand.
  virtual void copy(Context&, DType, const void* source, const Layout&, void* target) = 0;

  // Eight bytes of zeros, to be read only.
  virtual const void* zeros() = 0;

  // Whether each of the `rows` runs of `width` indices is constant. "No" is always safe.
  virtual bool repeats_along_rows(Context&, IndexArray, int64_t rows, int64_t width) = 0;

  virtual bool prefers_plan(const Workload&) = 0;
  virtual void group(Context&, const Destinations&, int64_t rows, IndexPolicy, int32_t* offsets,
                     int32_t* order) = 0;
  virtual void scatter(Context&, const ScatterJob&) = 0;
  virtual void number_rows(Context&, const NumberingJob&) = 0;
  virtual const Mover& mover() = 0;

  // What one more launch of a program costs, in additions.
  virtual int64_t launch_cost() const = 0;
  virtual std::shared_ptr<const Executable> compile(const Program&) = 0;
  virtual std::unique_ptr<const StageExecutable> compile(const Stage&) = 0;
  virtual std::unique_ptr<const SelectionExecutable> compile(const Selection&) = 0;
  virtual std::unique_ptr<NestedExecutable> compile(Branches) = 0;
  virtual ShortDistances short_distances() const { return ShortDistances::unrolled; }

  // A device multiplies either by `compute` or by `matmul`.
  virtual bool computes_terms() const { return false; }
  // Writes a term's batches to the target. No size is 0.
  virtual void compute(Context&, MatrixTerm, int64_t /*batches*/, const Placement& /*target*/) {}
  // Sets up what matmul needs, and gives the size of its workspace in bytes.
  virtual int64_t prepare_matmul() { return 0; }
  virtual void matmul(Context&, const MatMulJob&) {}
  virtual void multiply_groups(Context&, const GroupedProduct&) = 0;

  // Copies between the host and the device, either way, and waits for it.
  virtual void transfer(Context&, const void* source, void* target, int64_t bytes) = 0;
  // Waits for a flag in the device's memory.
  virtual bool read(Context&, const Bool* flag) { return *flag != 0; }
  virtual void branch(Context& context, const BranchJob& job) {
    job.run_side(context, read(context, job.predicate));
  }
};

// Groups the destinations by row, in scratch memory.
inline Plan make_plan(Context& context, Device& device, const Destinations& destinations,
                      int64_t rows, IndexPolicy policy) {
  require_plannable(destinations.count, rows);
  int32_t* offsets = context.scratch_array<int32_t>(rows + 1);
  int32_t* order = context.scratch_array<int32_t>(destinations.count);
  device.group(context, destinations, rows, policy, offsets, order);
  return {offsets, order, rows, int32_t(destinations.count)};
}

}  // namespace ortweld

// A thread computes one element of one position's row. The rows then take the general scatter.
#include <algorithm>

#include "cuda/index_check.h"
#include "cuda/interpreter.h"
#include "cuda/launch.cuh"

namespace ortweld::cuda {
namespace {

constexpr int kMaxSteps = 16;
constexpr Opcode kKnownOpcodes[] = {Opcode::add, Opcode::sub,  Opcode::mul,       Opcode::div,
                                    Opcode::exp, Opcode::relu, Opcode::leaky_relu};

struct Operation {
  Kind kind;
  Opcode opcode;
  int first, second;
  uint64_t bits;
  int64_t width;
  RowSource source;
  RowIndex index;  // empty if the position is the row
};

struct Operations {
  int count;
  Operation all[kMaxSteps];
};

template <class T>
__device__ T apply(Opcode opcode, T a, T b) {
  switch (opcode) {
    case Opcode::add:
      return a + b;
    case Opcode::sub:
      return a - b;
    case Opcode::mul:
      return a * b;
    case Opcode::div:
      return a / b;
    case Opcode::exp:
      return op::exp(a);
    case Opcode::relu:
      return op::relu(a);
    default:
      return op::leaky_relu(a, b);
  }
}

template <class T>
__global__ void evaluate(const __grid_constant__ Operations operations, int64_t count,
                         int64_t width, T* out, Reporter report) {
  const int64_t position = thread_number() / width, column = thread_number() % width;
  if (position >= count) return;
  Wide<T> values[kMaxSteps];
  for (int k = 0; k < operations.count; ++k) {
    const Operation& step = operations.all[k];
    if (step.kind == Kind::constant) {
      values[k] = bit_cast<Wide<T>>(BitsOf<Wide<T>>(step.bits));
    } else if (step.kind == Kind::load) {
      int64_t row = lesser(position, step.source.rows - 1);
      if (step.index.length > 0) row = normalize(step.index[position], step.source.rows);
      if (row < 0) report(step.index[position], step.source.rows);
      const int64_t offset = row * step.width + column / (width / step.width);
      values[k] = row < 0 ? Wide<T>(0) : widen(static_cast<const T*>(step.source.data)[offset]);
    } else if (step.kind == Kind::apply) {
      values[k] = apply(step.opcode, values[step.first], values[step.second]);
    } else {
      values[k] = step.kind == Kind::cast ? round_to<T>(values[step.first]) : values[step.first];
    }
  }
  out[thread_number()] = narrow<T>(values[operations.count - 1]);
}

// One store of the last value, one type, and no view but those that repeat each element in place.
bool is_simple(const RowProgram& body) {
  const Store& store = body.stores[0];
  if (body.stores.size() > 1 || body.size() > kMaxSteps || store.value != body.size() - 1 ||
      store.at.access == Access::slot || !is_floating(store.type) || !is_reducible(store.type)) {
    return false;
  }
  return std::ranges::all_of(body.instructions, [&](const RowInstruction& row) {
    if (wide_type(row.type) != wide_type(store.type)) return false;
    switch (row.kind) {
      case Kind::constant:
        return true;
      case Kind::cast:
        return row.type == store.type;
      case Kind::load:
        return row.type == store.type && row.at.access != Access::slot && !row.at.repeats_rows();
      case Kind::apply:
        return std::ranges::count(kKnownOpcodes, row.opcode) > 0;
      case Kind::view:
        return repeats_each_element(row, body[row.operands[0]].size());
      default:
        return false;
    }
  });
}

class InterpretedStage : public StageExecutable {
 public:
  InterpretedStage(const Stage& stage, Device& device) : body_(stage.body), device_(device) {}

  void run(Context& context, const StageJob& job) const override {
    const Store& store = body_.stores[0];
    const int64_t width = body_[store.value].size(), elements = Shape{job.count, width}.count();
    void* rows =
        store.scatters() ? context.scratch(elements * size_of(store.type)) : job.targets[0].data;
    IndexCheck index_check(stream_of(context), job.policy.check && !job.unchecked.empty(),
                           job.policy.skips_padding);
    visit_reducible(store.type, [&](auto tag) {
      using T = decltype(tag);
      if constexpr (kFloating<Wide<T>>) {
        launch(evaluate<T>, elements, stream_of(context), operations(job), job.count, width,
               static_cast<T*>(rows), index_check.reporter());
      }
    });
    index_check.finish();
    if (store.scatters()) scatter(context, job, rows, width);
  }

 private:
  static RowIndex index_for(const Addressing& at, const StageJob& job) {
    if (at.access == Access::owner) return job.owners;
    return at.access == Access::indexed ? job.indices[at.index] : RowIndex{};
  }

  Operations operations(const StageJob& job) const {
    Operations result{body_.size(), {}};
    for (int id = 0; id < body_.size(); ++id) {
      const RowInstruction& row = body_[id];
      Operation& step = result.all[id] = {row.kind, row.opcode, 0,  0,
                                          row.bits, row.size(), {}, index_for(row.at, job)};
      if (row.kind == Kind::load) step.source = job.sources[row.number];
      if (row.operands.empty()) continue;
      step.first = row.operands.front();
      step.second = row.operands.back();
    }
    return result;
  }

  void scatter(Context& context, const StageJob& job, const void* rows, int64_t width) const {
    const Store& store = body_.stores[0];
    const RowTarget& target = job.targets[0];
    device_.scatter(
        context,
        {.type = store.type,
         .reduction = store.scatter.reduction,
         .rows = target.rows,
         .width = width,
         .output = target.data,
         .data = target.start,
         .data_is_scalar = target.start_is_scalar,
         .destinations = row_destinations(index_for(store.at, job), job.count, target.rows),
         .messages = {.source = rows, .source_stride = width, .source_rows = job.count},
         .plan = job.plan,
         .policy = job.policy,
         .reset_value = target.reset_value,
         .reset = store.scatter.reset,
         .divide_by_count = store.scatter.divides});
  }

  RowProgram body_;
  Device& device_;
};

}  // namespace

std::unique_ptr<const StageExecutable> interpret(const Stage& stage, Device& device) {
  if (stage.is_scan || !is_simple(stage.body)) return nullptr;
  return std::make_unique<InterpretedStage>(stage, device);
}

}  // namespace ortweld::cuda

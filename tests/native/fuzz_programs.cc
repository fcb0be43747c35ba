// libFuzzer's entry point. Text is refused with an Error, or else everything after the parser
// copes.
#include "core/hoisting.h"
#include "core/nested_model.h"
#include "core/schedule.h"
#include "ir/text.h"
#include "passes/flat_kernel.h"
#include "passes/partition.h"
#include "passes/predication.h"
#include "passes/scan.h"
#include "passes/schedules.h"
#include "passes/table_hoisting.h"
#include "render/program.h"
#include "render/selection.h"
#include "render/stage.h"
#include "runtime/matrix_runner.h"
#include "upgrade/upgrade.h"

using namespace ortweld;

namespace {

template <class Action>
void may_refuse(Action&& action) {
  try {
    action();
  } catch (const Error&) {
  }
}

void exercise(const Program& program) {
  cuda::render(program);
  std::vector<Tensor> inputs;
  for (DType type : program.input_types) {
    inputs.push_back({nullptr, type, Shape(inputs.size() % 3, int64_t(inputs.size() % 2 + 1))});
  }
  const ProgramShapes shapes = infer_shapes(program, inputs);
  if (!shapes.problem) schedule(program.given(values_to_hoist(program, shapes, 0)));
  std::vector<DType> outputs;
  for (int id : program.outputs)
    outputs.push_back(program[id].type == DType::f16 ? DType::f32 : program[id].type);
  schedule(program.adapt(program.input_types, outputs));
  for (int id = 0; id < program.size(); ++id) {
    if (program[id].kind == Kind::condition) schedule(program.decide(id, id % 2));
  }
}

void exercise(const RowProgram& program, int input_count) {
  for (const RowInstruction& row : program.instructions) {
    if (row.shape.count() > kMaxRowSize) return;
    if (row.shape.count() == 0) __builtin_trap();
    if (row.kind != Kind::view) continue;
    const int size = program[row.operands[0]].size();
    for (int element : viewed_elements(row)) {
      if (element < 0 || element >= size) __builtin_trap();
    }
  }
  for (bool planned : {false, true}) {
    const Walks walks = usual_walks(program, [&](const Workload&) { return planned; });
    const cuda::Alignment alignment = planned ? cuda::Alignment::packs : cuda::Alignment::elements;
    for (const Stage& stage : split_into_stages(program, walks)) {
      may_refuse([&] { cuda::render(stage, {alignment}); });
    }
  }
  if (const auto hoisted = hoist_to_tables(program, input_count)) {
    for (const RowProgram& table : hoisted->tables) exercise(table, input_count);
    exercise(hoisted->rest, input_count + kMaxOutputs);
  }
}

// An input of open rank gets sizes that many rows divide.
void exercise(const ir::Program& program, passes::Fusion fusion) {
  std::vector<Shape> shapes = passes::example_shapes(program);
  const std::vector<int> inputs = program.inputs();
  for (size_t k = 0; k < inputs.size(); ++k) {
    const ir::Type& type = program[inputs[k]].type;
    if (type.is_open) shapes[k] = is_floating(type.element) ? Shape{2, 24} : Shape{2};
  }
  const passes::Pipeline pipeline = passes::partition(passes::specialize(program, shapes),
                                                      passes::plain_storage(program), fusion);
  for (const passes::Kernel& kernel : pipeline.kernels) {
    if (const auto* rows = std::get_if<RowProgram>(&kernel.code))
      exercise(*rows, int(kernel.inputs.size()));
    if (const auto* code = std::get_if<passes::SelectionCode>(&kernel.code))
      cuda::render(code->selection, cuda::kLargeTile);
  }
}

// Takes the matrix schedule through all but the arithmetic.
class DryDevice final : public Device, public Context {
 public:
  explicit DryDevice(bool computes_terms) : computes_terms_(computes_terms) {}

  bool computes_terms() const override { return computes_terms_; }
  void compute(Context&, MatrixTerm term, int64_t batches, const Placement&) override {
    if (batches <= 0 || term.rows <= 0 || term.columns <= 0) __builtin_trap();
  }
  std::shared_ptr<const Executable> compile(const Program& program) override {
    return std::make_shared<Dry>(program);
  }
  void* scratch(int64_t) override { return &word_; }
  const void* zeros() override { return &word_; }

  void copy(Context&, DType, const void*, const Layout&, void*) override {}
  bool repeats_along_rows(Context&, IndexArray, int64_t, int64_t) override { return false; }
  bool prefers_plan(const Workload&) override { return false; }
  void group(Context&, const Destinations&, int64_t, IndexPolicy, int32_t*, int32_t*) override {}
  void number_rows(Context&, const NumberingJob&) override {}
  void scatter(Context&, const ScatterJob&) override {}
  void multiply_groups(Context&, const GroupedProduct&) override {}
  const Mover& mover() override { __builtin_trap(); }
  int64_t launch_cost() const override { return 0; }
  std::unique_ptr<const StageExecutable> compile(const Stage&) override { return nullptr; }
  std::unique_ptr<const SelectionExecutable> compile(const Selection&) override { return nullptr; }
  std::unique_ptr<NestedExecutable> compile(Branches) override { return nullptr; }
  void transfer(Context&, const void*, void*, int64_t) override {}
  void parallel_for(int64_t, const std::function<void(int64_t)>&) override {}
  void* cuda_stream() override { return nullptr; }
  bool allows_tf32() override { return false; }

 private:
  struct Dry final : Executable {
    using Executable::Executable;
    void run(Context&, const Launch&) const override {}
  };

  bool computes_terms_;
  uint64_t word_ = 0;
};

void exercise_steps(const ir::Program& program, bool computes_terms, const Shape& open_shape) {
  DryDevice device(computes_terms);
  const MatrixRunner runner(program, passes::plain_storage(program), device);
  const std::vector<Shape> shapes = passes::example_shapes(program);
  std::vector<Tensor> inputs;
  for (int id : program.inputs()) {
    const ir::Type& type = program[id].type;
    Shape shape = type.is_open ? open_shape : shapes[inputs.size()];
    if (type.is_open && type.element == DType::boolean) shape = {};
    if (type.is_open && program[id].kind == ir::Kind::sizes) shape = {0, -1, 4};
    inputs.push_back({device.scratch(0), type.element, shape});
  }
  runner.run(device, inputs, [&](size_t, const Shape& shape) {
    return Tensor{device.scratch(0), DType::f32, shape};
  });
}

// Every chain of it is the text, and every program the same.
class ChainNode final : public Node {
 public:
  ChainNode(std::string_view text, DType first) : text_(text), first_(first) {}

  std::optional<std::string> text(const char* name) const override {
    if (!std::string_view(name).starts_with("program")) return std::string(text_);
    return "ortweld 1\n%0 = input f32\n%1 = neg f32 %0\noutput %1";
  }
  std::vector<DType> input_types(size_t) const override { return {first_, DType::f32, DType::i64}; }
  std::vector<DType> output_types() const override { return {DType::f32}; }

  std::optional<int64_t> integer(const char*) const override { return {}; }
  std::optional<float> real(const char*) const override { return {}; }
  std::optional<std::string> bytes(const char*) const override { return {}; }
  size_t output_count() const override { return 1; }
  bool is_constant(size_t) const override { return false; }
  std::shared_ptr<const Runtime> runtime() const override { return nullptr; }

 private:
  std::string_view text_;
  DType first_;
};

void exercise(const ir::Program& program) {
  const std::string text = ir::print(program);
  // An upgrade may give more than a file can hold.
  if (program.size() < ir::kMaxLength / 8 && text.size() < 1 << 16) {
    try {
      ir::parse(text);
    } catch (const Error&) {
      __builtin_trap();
    }
  }
  const passes::Schedule chosen = passes::choose_schedule(program);
  if (chosen == passes::Schedule::flat) return exercise(*passes::flat_kernel(program));
  if (chosen == passes::Schedule::moves) return void(passes::predicated(program));
  if (chosen == passes::Schedule::scan) {
    may_refuse([&] { cuda::render(passes::likely_kernel(program).stage); });
    return exercise(passes::Scan(program, passes::plain_storage(program)).body,
                    passes::Fusion::rows);
  }
  if (chosen == passes::Schedule::matrices) {
    for (const Shape& shape : {Shape{4, 4}, Shape{2, 4, 4}, Shape{1, 0, 0}}) {
      for (bool computes_terms : {true, false}) {
        may_refuse([&] { exercise_steps(program, computes_terms, shape); });
      }
    }
    return;
  }
  exercise(program, passes::Fusion::rows);
  exercise(program, passes::Fusion::none);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using enum DType;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  may_refuse([&] { exercise(ir::parse(text)); });
  may_refuse([&] { exercise(upgrade::elementwise_program(text)); });
  may_refuse([&] {
    const std::vector<DType> types{i64, absent, absent, absent, i64, f32,
                                   f32, f32,    f32,    f32,    i32, i32};
    exercise(upgrade::row_program(text, types).program);
  });
  may_refuse([&] { exercise(upgrade::chain(ChainNode(text, f32)).program); });
  may_refuse([&] { exercise(upgrade::conditional(ChainNode(text, boolean)).program); });
  may_refuse([&] {
    const DType types[] = {f32, f32};
    NestedModel::parse(std::string(text), types, std::span(types, 1));
  });
  with_node_names(text, text);
  return 0;
}

// Checks a node as loading it would, but with no runtime and no processor.
#include <algorithm>
#include <map>
#include <variant>

#include "core/selection.h"
#include "ops/op.h"
#include "python/bindings.h"
#include "render/stage.h"

namespace ortweld {
namespace {

// The last alternative takes a value of any other type.
using Attributes =
    std::map<std::string, std::variant<int64_t, float, std::string, pybind11::object>>;

class DescribedNode final : public Node {
 public:
  DescribedNode(const Attributes& attributes, std::span<const std::optional<int>> inputs,
                std::span<const int> outputs)
      : attributes_(attributes) {
    for (std::optional<int> type : inputs) inputs_.push_back(DType(type.value_or(0)));
    for (int type : outputs) outputs_.push_back(DType(type));
  }

  std::optional<int64_t> integer(const char* name) const override { return find<int64_t>(name); }
  std::optional<float> real(const char* name) const override { return find<float>(name); }
  std::optional<std::string> text(const char* name) const override {
    return find<std::string>(name);
  }
  std::optional<std::string> bytes(const char* name) const override { return text(name); }
  size_t output_count() const override { return outputs_.size(); }
  std::vector<DType> input_types(size_t first) const override {
    return {inputs_.begin() + first, inputs_.end()};
  }
  std::vector<DType> output_types() const override { return outputs_; }
  bool is_constant(size_t) const override { return false; }
  std::shared_ptr<const Runtime> runtime() const override { return nullptr; }

 private:
  template <class T>
  std::optional<T> find(const char* name) const {
    const auto found = attributes_.find(name);
    if (found == attributes_.end()) return std::nullopt;
    if (!std::holds_alternative<T>(found->second)) fail_on_attribute_type(name);
    return std::get<T>(found->second);
  }

  const Attributes& attributes_;
  std::vector<DType> inputs_, outputs_;
};

// Loading a node only compiles its programs, so nothing else here is reached.
class IdleDevice final : public Device {
 public:
  std::shared_ptr<const Executable> compile(const Program& program) override {
    return std::make_shared<Idle>(program);
  }

  // A stage may be too large to render, and a model must load on either device.
  std::unique_ptr<const StageExecutable> compile(const Stage& stage) override {
    cuda::render(stage);
    return nullptr;
  }
  std::unique_ptr<const SelectionExecutable> compile(const Selection&) override { return nullptr; }
  std::unique_ptr<NestedExecutable> compile(Branches) override { return nullptr; }
  bool prefers_plan(const Workload& workload) override { return workload.has_plan; }
  bool computes_terms() const override { return true; }

  void copy(Context&, DType, const void*, const Layout&, void*) override { refuse(); }
  bool repeats_along_rows(Context&, IndexArray, int64_t, int64_t) override { refuse(); }
  void group(Context&, const Destinations&, int64_t, IndexPolicy, int32_t*, int32_t*) override {
    refuse();
  }
  void scatter(Context&, const ScatterJob&) override { refuse(); }
  void number_rows(Context&, const NumberingJob&) override { refuse(); }
  void multiply_groups(Context&, const GroupedProduct&) override { refuse(); }
  const Mover& mover() override { refuse(); }
  const void* zeros() override { refuse(); }
  int64_t launch_cost() const override { refuse(); }
  void transfer(Context&, const void*, void*, int64_t) override { refuse(); }

 private:
  struct Idle final : Executable {
    using Executable::Executable;
    void run(Context&, const Launch&) const override { refuse(); }
  };

  [[noreturn]] static void refuse() { throw std::logic_error("validation runs nothing"); }
};

void check_inputs(std::span<const Input> signature, std::span<const std::optional<int>> inputs) {
  const bool is_variadic = signature.back().kind == Input::Kind::variadic;
  require(is_variadic || inputs.size() <= signature.size(), "it has ", inputs.size(),
          " inputs, but takes ", signature.size());
  for (size_t k = 0; k < std::max(signature.size(), inputs.size()); ++k) {
    const Input& input = signature[std::min(k, signature.size() - 1)];
    const bool is_optional =
        input.kind == Input::Kind::shape || input.kind == Input::Kind::optional;
    require(is_optional || (k < inputs.size() && inputs[k]), "input ", k, " is missing");
  }
}

// Types are ONNX's numbers, and an input that is left out has none.
void validate_node(std::string_view op_type, const Attributes& attributes,
                   const std::vector<std::optional<int>>& inputs, const std::vector<int>& outputs) {
  const auto found = std::ranges::find(kOps, op_type, &OpDefinition::name);
  if (found == std::end(kOps)) fail("unknown op ", excerpt(op_type));
  check_inputs((*found)->inputs, inputs);
  IdleDevice device;
  load_kernel(**found, DescribedNode(attributes, inputs, outputs), device);
}

}  // namespace

void bind_validation(pybind11::module_& module) { module.def("validate_node", &validate_node); }

}  // namespace ortweld

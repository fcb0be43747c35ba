// Rows: runs a row program.
#include "ops/rows_runner.h"
#include "ops/scatter_kernel.h"

namespace ortweld {
namespace {

class Rows : public Kernel {
 public:
  // ORT can keep only a fixed input on the host, so the shapes come first.
  static constexpr Input kInputs[kMaxShapeInputs + 1] = {{"shape0", Input::Kind::shape},
                                                         {"shape1", Input::Kind::shape},
                                                         {"shape2", Input::Kind::shape},
                                                         {"shape3", Input::Kind::shape},
                                                         {"inputs", Input::Kind::variadic}};

  Rows(const Node& node, Device& device)
      : input_types_(node.input_types(kMaxShapeInputs)),
        runner_(program_of(node), device, index_policy(node)) {
    runner_.prepare();
  }

  void run(Call& call) const override {
    const std::vector<Tensor> inputs = call.inputs(kMaxShapeInputs, input_types_);
    const auto result_shape = [&](const Scatter& scatter) {
      const Shape& start = inputs[scatter.start].shape;
      return scatter.shape ? expanded(call, *scatter.shape, start) : start;
    };
    runner_.run(call, inputs, result_shape, [&](size_t k, const Shape& shape) {
      return call.output(k, runner_.program().stores[k].type, shape);
    });
  }

 private:
  RowProgram program_of(const Node& node) const {
    RowProgram program = RowProgram::parse(node.required_text("program"));
    program.adapt(input_types_, node.output_types());
    return program;
  }

  std::vector<DType> input_types_;
  RowsRunner runner_;
};

}  // namespace

const OpDefinition kRows{"Rows", Rows::kInputs, create_kernel<Rows>};

}  // namespace ortweld

// Rows: runs a row program.
#include <algorithm>
#include <deque>

#include "core/table_hoisting.h"
#include "ops/row_inputs.h"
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
    if (auto split = hoist_to_tables(runner_.program(), int(input_types_.size()))) {
      for (RowProgram& table : split->tables)
        tables_.emplace_back(std::move(table), device, IndexPolicy{}).prepare();
      rest_.emplace(std::move(split->rest), device, index_policy(node));
    }
    (rest_ ? *rest_ : runner_).prepare();
  }

  void run(Call& call) const override {
    std::vector<Tensor> inputs = call.inputs(kMaxShapeInputs, input_types_);
    const auto result_shape = [&](const Scatter& scatter) {
      const Shape& start = inputs[scatter.start].shape;
      return scatter.shape ? expanded(call, *scatter.shape, start) : start;
    };
    const bool hoists = has_smaller_tables(inputs);
    if (hoists) append_tables(call, inputs);
    (hoists ? *rest_ : runner_).run(call, inputs, result_shape, [&](size_t k, const Shape& shape) {
      return call.output(k, runner_.program().stores[k].type, shape);
    });
  }

 private:
  bool has_smaller_tables(std::span<const Tensor> inputs) const {
    if (!rest_) return false;
    const int64_t count = count_positions(runner_.program(), inputs);
    return std::ranges::all_of(tables_, [&](const RowsRunner& table) {
      return count_positions(table.program(), inputs) <= count;
    });
  }

  void append_tables(Context& context, std::vector<Tensor>& inputs) const {
    for (const RowsRunner& table : tables_) {
      const std::vector<Store>& stores = table.program().stores;
      std::vector<Tensor> results(stores.size());
      table.run(context, inputs, {}, [&](size_t k, const Shape& shape) {
        const DType type = stores[k].type;
        return results[k] = {context.scratch(shape.count() * size_of(type)), type, shape};
      });
      inputs.insert(inputs.end(), results.begin(), results.end());
    }
  }

  RowProgram program_of(const Node& node) const {
    RowProgram program = RowProgram::parse(node.required_text("program"));
    program.adapt(input_types_, node.output_types());
    return program;
  }

  std::vector<DType> input_types_;
  RowsRunner runner_;
  // The same program in parts, for runs whose positions outnumber the rows that they gather from.
  std::deque<RowsRunner> tables_;
  std::optional<RowsRunner> rest_;
};

}  // namespace

const OpDefinition kRows{"Rows", Rows::kInputs, create_kernel<Rows>};

}  // namespace ortweld

// Dense, Tiled and Conditional carried chains: products, views and calls of elementwise programs.
// A chain declared no types for its inputs and views, so those come from whatever reads them.
#include <map>

#include "ir/text.h"
#include "upgrade/upgrade.h"

namespace ortweld::upgrade {
namespace {

// Each step, and the instruction that has its syntax.
constexpr std::string_view kStepNames[] = {"program",   "matmul",  "batched", "conv",
                                           "softmax",   "concat",  "slice",   "transpose",
                                           "unsqueeze", "reshape", "expand"};
constexpr std::string_view kNewNames[] = {"input",     "dot",     "dot",      "conv",
                                          "softmax",   "concat",  "crop",     "transpose",
                                          "unsqueeze", "reshape", "broadcast"};

class ChainUpgrade {
 public:
  explicit ChainUpgrade(const Node& node) : node_(node), input_count_(node.input_types().size()) {}

  // Gives its outputs.
  std::vector<int> add_chain(const char* attribute) try {
    const std::string text = node_.required_text(attribute);
    const std::vector<DType> types = node_.output_types();
    std::vector<int> outputs;
    steps_.clear();
    values_.clear();
    parse_lines(text, kFirstVersion, [&](Words& words) {
      require(outputs.empty(), "'output' must be the last line");
      if (!words.accept("output")) return parse_step(words);
      do outputs.push_back(words.value(defined()));
      while (!words.empty());
    });
    require(outputs.size() == types.size(), "the node has ", types.size(),
            " outputs, but its chain has ", outputs.size());
    for (size_t k = 0; k < types.size(); ++k) outputs[k] = value(outputs[k], imitated_by(types[k]));
    return outputs;
  } catch (const Error& error) {
    fail("bad chain: ", error.what());
  }

  std::vector<int> add_sides() {
    const int condition = input(0, {ir::Kind::input, {DType::boolean}});
    std::vector<int> outputs = add_chain("then_chain");
    const std::vector<int> others = add_chain("else_chain");
    for (size_t k = 0; k < outputs.size(); ++k) {
      outputs[k] = builder_.condition(condition, outputs[k], others[k]);
    }
    return outputs;
  }

  NodeProgram finish(std::vector<int> outputs) const {
    return {builder_.finish(std::move(outputs)), positions_};
  }

 private:
  struct Step {
    ir::Instruction instruction;         // whose operands number the chain's values
    std::optional<DType> operand_type;   // if the step states one
    std::optional<ir::Program> program;  // which it calls instead
    bool transposes_right = false;
  };

  int defined() const { return int(input_count_ + steps_.size()); }

  void parse_step(Words& words) {
    constexpr size_t kMaxSteps = 128;
    require(steps_.size() < kMaxSteps, "more than ", kMaxSteps, " steps");
    words.definition(defined());
    const std::string_view old_name = words.next();
    const std::string_view name = kNewNames[parse_choice(old_name, kStepNames, "step")];
    Step step;
    if (old_name == "program") {
      const std::string attribute = concat("program", parse_number<int>(words.next()));
      step.program = elementwise_program(node_.required_text(attribute.c_str()));
    }
    if (name == "dot" || name == "conv") step.operand_type = parse_type(words.next());
    if (name == "softmax") step.operand_type = DType::f32;
    step.instruction = ir::parse_instruction(name, {}, words, defined());
    step.transposes_right = old_name == "matmul" && words.accept("transpose_b");
    steps_.push_back(std::move(step));
  }

  int input(size_t position, const ir::Instruction& instruction) {
    require(position < input_count_, "a shape or a condition must be among the node's inputs");
    const auto [known, is_new] = inputs_.try_emplace({position, instruction});
    if (is_new) {
      known->second = builder_.append(instruction);
      positions_.push_back(position);
    }
    return known->second;
  }

  // Only an input, or a view or concat of inputs, takes on the type that is wanted.
  int value(size_t number, DType wanted) {
    if (number < input_count_) return input(number, {ir::Kind::input, {wanted}});
    const Step& step = steps_[number - input_count_];
    if (step.program || step.operand_type) wanted = DType::absent;
    const auto [known, is_new] = values_.try_emplace({number, wanted});
    if (is_new) known->second = step.program ? add_call(step) : add_step(step, wanted);
    return known->second;
  }

  int add_step(const Step& step, DType wanted) {
    ir::Instruction instruction = step.instruction;
    std::vector<int>& operands = instruction.operands;
    require(operands.size() > step.transposes_right, "a step has too few operands");
    for (size_t k = 0; k < operands.size(); ++k) {
      operands[k] = k > 0 && instruction.is_view()
                        ? input(operands[k], {ir::Kind::sizes, {DType::i64}})
                        : value(operands[k], step.operand_type.value_or(wanted));
    }
    if (step.transposes_right) operands[1] = builder_.transpose(operands[1], {1, 0});
    if (!step.operand_type) instruction.type.element = builder_.type(operands[0]).element;
    return builder_.append(std::move(instruction));
  }

  int add_call(const Step& step) {
    const ir::Program& program = *step.program;
    auto operand = step.instruction.operands.begin();
    require(program.outputs.size() == 1 && program.size() <= kMaxInstructions &&
                program.inputs().size() == step.instruction.operands.size(),
            "a step's program must be short, and have one output and an input for each operand");
    std::vector<int> new_ids;
    for (ir::Instruction instruction : program.instructions) {
      for (int& id : instruction.operands) id = new_ids[id];
      new_ids.push_back(instruction.is_input() ? value(*operand++, instruction.type.element)
                                               : builder_.append(std::move(instruction)));
    }
    return new_ids[program.outputs[0]];
  }

  const Node& node_;
  size_t input_count_;
  ir::Builder builder_;
  std::vector<size_t> positions_;
  std::map<std::pair<size_t, ir::Instruction>, int> inputs_;
  std::vector<Step> steps_;
  std::map<std::pair<size_t, DType>, int> values_;
};

}  // namespace

NodeProgram chain(const Node& node) {
  ChainUpgrade upgrade(node);
  return upgrade.finish(upgrade.add_chain("chain"));
}

NodeProgram conditional(const Node& node) {
  ChainUpgrade upgrade(node);
  return upgrade.finish(upgrade.add_sides());
}

}  // namespace ortweld::upgrade

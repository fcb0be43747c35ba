#include "core/chain.h"

#include <algorithm>

#include "core/lines.h"

namespace ortweld {
namespace {

Step parse_product(Words& words, int defined) {
  const DType type = parse_type(words.next());
  require(type == DType::f32 || type == DType::f16 || type == DType::bf16, "matmul does not take ",
          type);
  std::vector<int> operands{words.value(defined), words.value(defined)};
  return {Product{type, words.accept("transpose_b")}, std::move(operands)};
}

Step parse_call(Words& words, int defined, const std::function<std::string(int)>& program_text) {
  Program program = Program::parse(program_text(parse_number<int>(words.next())));
  require(program.outputs.size() == 1, "a step's program must have one output");
  for (const Instruction& instruction : program.instructions) {
    require(instruction.kind != Kind::reduce && instruction.kind != Kind::condition,
            "a step's program must be elementwise");
  }
  std::vector<int> operands;
  for (size_t k = 0; k < program.input_types.size(); ++k) operands.push_back(words.value(defined));
  return {std::move(program), std::move(operands)};
}

}  // namespace

Chain Chain::parse(std::string_view text, int input_count,
                   const std::function<std::string(int)>& program_text) {
  Chain chain;
  const auto parse_line = [&](Words& words) {
    const int defined = input_count + int(chain.steps.size());
    require(chain.outputs.empty(), "'output' must be the last line");
    if (words.accept("output")) {
      do {
        const int id = words.value(defined);
        require(id >= input_count && std::ranges::count(chain.outputs, id) == 0,
                "each output needs a step of its own");
        chain.outputs.push_back(id);
      } while (!words.empty());
      return;
    }
    require(chain.steps.size() < kMaxChainSteps, "more than ", kMaxChainSteps, " steps");
    words.definition(defined);
    constexpr std::string_view kActions[] = {"matmul", "program"};
    chain.steps.push_back(parse_choice(words.next(), kActions, "step") == 0
                              ? parse_product(words, defined)
                              : parse_call(words, defined, program_text));
  };
  try {
    parse_lines(text, parse_line);
    require(!chain.outputs.empty(), "there is no 'output' line");
  } catch (const Error& error) {
    fail("bad chain: ", error.what());
  }
  return chain;
}

}  // namespace ortweld

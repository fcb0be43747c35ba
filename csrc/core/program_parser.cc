#include "core/instruction_parser.h"
#include "core/program.h"

namespace ortweld {
namespace {

class Parser {
 public:
  void parse_line(Words& words) {
    require(program_.outputs.empty(), "'output' must be the last line");
    if (words.accept("output")) return parse_outputs(words);
    require(program_.size() < kMaxInstructions, "more than ", kMaxInstructions, " instructions");
    words.definition(program_.size());
    const std::string_view name = words.next();
    Instruction instruction{.type = parse_type(words.next())};
    parse_instruction(name, words, instruction);
    types_.push_back(instruction.type);
    program_.instructions.push_back(std::move(instruction));
  }

  Program finish() {
    require(!program_.outputs.empty(), "the program has no 'output' line");
    return std::move(program_);
  }

 private:
  void parse_outputs(Words& words) {
    do {
      program_.outputs.push_back(words.value(program_.size()));
    } while (!words.empty());
    require(program_.outputs.size() <= kMaxOutputs, "more than ", kMaxOutputs, " outputs");
  }

  void parse_instruction(std::string_view name, Words& words, Instruction& instruction) {
    const DType type = instruction.type;
    InstructionParser parser(words, types_, instruction);
    if (name == "input") {
      instruction.number = int(program_.input_types.size());
      require(instruction.number < kMaxInputs, "more than ", kMaxInputs, " inputs");
      program_.input_types.push_back(type);
    } else if (name == "scalar") {
      instruction.kind = Kind::scalar;
      parser.operand(type);
      instruction.number = parse_number<int>(words.next());
      require(instruction.number >= 0 && instruction.number <= kMaxScalarRank, "bad rank");
    } else if (name == "reduce") {
      instruction.kind = Kind::reduce;
      parser.operand(type);
      parser.fold();
      require(++reductions_ <= kMaxReductions, "more than ", kMaxReductions, " reductions");
    } else if (name == "if") {
      instruction.kind = Kind::condition;
      parser.choice();
    } else {
      parser.arithmetic(name);
      if (instruction.kind == Kind::select) {
        instruction.strategy = Strategy(parse_choice(words.next(), kStrategyNames, "strategy"));
      }
    }
  }

  Program program_;
  std::vector<DType> types_;
  int reductions_ = 0;
};

}  // namespace

Program Program::parse(std::string_view text) {
  Parser parser;
  try {
    parse_lines(text, [&](Words& words) { parser.parse_line(words); });
    return parser.finish();
  } catch (const Error& error) {
    fail("bad program: ", error.what());
  }
}

}  // namespace ortweld

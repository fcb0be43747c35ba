#include <algorithm>
#include <optional>

#include "core/lines.h"
#include "core/program.h"

namespace ortweld {
namespace {

uint64_t parse_constant(std::string_view word, DType type) {
  return visit_type(type, [&](auto tag) -> uint64_t {
    using T = decltype(tag);
    if constexpr (kFloating<Wide<T>>) {
      return bit_cast<BitsOf<Wide<T>>>(op::cast<T>(parse_number<double>(word)));
    } else {
      const T number = parse_number<T>(word);
      require(!kSame<T, Bool> || number <= 1, "a bool is 0 or 1");
      return bit_cast<BitsOf<T>>(number);
    }
  });
}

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

  DType parse_operand(Words& words, Instruction& instruction, std::optional<DType> expected = {}) {
    const int id = words.value(program_.size());
    const DType type = program_[id].type;
    require(type == expected.value_or(type), "%", id, " is ", type, ", not ",
            expected.value_or(type));
    instruction.operands.push_back(id);
    return type;
  }

  void parse_instruction(std::string_view name, Words& words, Instruction& instruction) {
    const DType type = instruction.type;
    if (name == "input") {
      instruction.number = int(program_.input_types.size());
      require(instruction.number < kMaxInputs, "more than ", kMaxInputs, " inputs");
      program_.input_types.push_back(type);
    } else if (name == "const") {
      instruction.kind = Kind::constant;
      instruction.bits = parse_constant(words.next(), type);
    } else if (name == "cast") {
      instruction.kind = Kind::cast;
      parse_operand(words, instruction);
      instruction.saturate = words.accept("saturate");
    } else if (name == "scalar") {
      instruction.kind = Kind::scalar;
      parse_operand(words, instruction, type);
      instruction.number = parse_number<int>(words.next());
      require(instruction.number >= 0 && instruction.number <= kMaxScalarRank, "bad rank");
    } else if (name == "reduce") {
      instruction.kind = Kind::reduce;
      parse_operand(words, instruction, type);
      instruction.fold = Fold(parse_choice(words.next(), kFoldNames, "reduction"));
      constexpr TypeSet kFoldTypes[] = {kNumbers, kFloats, kAnyType, kAnyType};
      require(contains(kFoldTypes[int(instruction.fold)], type), "cannot reduce ", type, " so");
      require(++reductions_ <= kMaxReductions, "more than ", kMaxReductions, " reductions");
    } else if (name == "select" || name == "if") {
      instruction.kind = name == "if" ? Kind::condition : Kind::select;
      for (DType expected : {DType::boolean, type, type})
        parse_operand(words, instruction, expected);
      if (name == "select") {
        instruction.strategy = Strategy(parse_choice(words.next(), kStrategyNames, "strategy"));
      }
    } else {
      parse_opcode(name, words, instruction);
    }
  }

  void parse_opcode(std::string_view name, Words& words, Instruction& instruction) {
    const auto* info = std::ranges::find(kOpcodes, name, &OpcodeInfo::name);
    if (info == std::end(kOpcodes)) fail("unknown instruction ", excerpt(name));
    instruction.kind = Kind::apply;
    instruction.opcode = Opcode(info - kOpcodes);
    const DType type = parse_operand(words, instruction);
    for (int k = 1; k < info->arity; ++k) parse_operand(words, instruction, type);
    require(contains(info->types, type), info->name, " does not take ", type);
    const DType result = info->gives_bool ? DType::boolean : type;
    require(instruction.type == result, info->name, " gives ", result, ", not ", instruction.type);
  }

  Program program_;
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

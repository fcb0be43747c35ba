#include "core/instruction_parser.h"

#include <algorithm>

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

}  // namespace

void InstructionParser::arithmetic(std::string_view name) {
  if (name == "const") {
    instruction_.kind = Kind::constant;
    instruction_.bits = parse_constant(words_.next(), instruction_.type);
  } else if (name == "cast") {
    instruction_.kind = Kind::cast;
    operand();
    instruction_.saturate = words_.accept("saturate");
  } else if (name == "select") {
    instruction_.kind = Kind::select;
    choice();
  } else {
    opcode(name);
  }
}

DType InstructionParser::operand(std::optional<DType> expected) {
  const int id = words_.value(int(types_.size()));
  const DType type = types_[id];
  require(type == expected.value_or(type), "%", id, " is ", type, ", not ",
          expected.value_or(type));
  instruction_.operands.push_back(id);
  return type;
}

void InstructionParser::choice() {
  for (DType expected : {DType::boolean, instruction_.type, instruction_.type}) operand(expected);
}

void InstructionParser::fold() {
  constexpr TypeSet kFoldTypes[] = {kNumbers, kFloats, kAnyType, kAnyType};
  const size_t fold = parse_choice(words_.next(), kFoldNames, "reduction");
  require(contains(kFoldTypes[fold], instruction_.type), "cannot reduce ", instruction_.type,
          " so");
  instruction_.fold = Fold(fold);
}

void InstructionParser::opcode(std::string_view name) {
  const auto* info = std::ranges::find(kOpcodes, name, &OpcodeInfo::name);
  if (info == std::end(kOpcodes)) fail("unknown instruction ", excerpt(name));
  instruction_.kind = Kind::apply;
  instruction_.opcode = Opcode(info - kOpcodes);
  const DType type = operand();
  for (int k = 1; k < info->arity; ++k) operand(type);
  require(contains(info->types, type), info->name, " does not take ", type);
  const DType result = info->gives_bool ? DType::boolean : type;
  require(instruction_.type == result, info->name, " gives ", result, ", not ", instruction_.type);
}

}  // namespace ortweld

// The instructions that dense programs and row programs share.
#pragma once

#include <optional>

#include "core/lines.h"
#include "core/program.h"

namespace ortweld {

// Fills in an instruction, whose type is known, from the rest of its line.
class InstructionParser {
 public:
  // `types` are those of the earlier values.
  InstructionParser(Words& words, std::span<const DType> types, Instruction& instruction)
      : words_(words), types_(types), instruction_(instruction) {}

  // A const, a cast, a select or an opcode.
  void arithmetic(std::string_view name);

  DType operand(std::optional<DType> expected = {});

  // A condition and two sides.
  void choice();

  // The name of a fold.
  void fold();

 private:
  void opcode(std::string_view name);

  Words& words_;
  std::span<const DType> types_;
  Instruction& instruction_;
};

}  // namespace ortweld

// The text of a program, which docs/internals/programs.md describes.
#pragma once

#include "core/lines.h"
#include "ir/builder.h"

namespace ortweld::ir {

// Throws unless the text is a well-formed program within the limits.
Program parse(std::string_view text);

// The same for any version, given a parser for what follows `%n =` when n values are defined.
Program parse_program(std::string_view text, int version, Builder& builder,
                      const std::function<Instruction(Words&, int)>& parse_definition);

Opcode parse_opcode(std::string_view name);

// A type such as `f32[N,4*C]`, whose names the builder learns.
Type parse_value_type(std::string_view word, Builder& builder);

// What follows an instruction's name and type on its line. Operands must be below `defined`.
Instruction parse_instruction(std::string_view name, Type type, Words& words, int defined);

std::string print(const Program& program);

std::string show_size(const Size& size, std::span<const std::string> names);
std::string show_shape(const Type& type, std::span<const std::string> names);

}  // namespace ortweld::ir

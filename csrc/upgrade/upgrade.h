// Turns the ops of format 1 into programs of the IR when a model loads. docs/internals/format_1.md
// says what they meant.
#pragma once

#include "ops/node_program.h"

namespace ortweld::upgrade {

inline constexpr int kFirstVersion = 1;

inline constexpr Input kRowsInputs[] = {{"shape0", Input::Kind::shape},
                                        {"shape1", Input::Kind::shape},
                                        {"shape2", Input::Kind::shape},
                                        {"shape3", Input::Kind::shape},
                                        {"inputs", Input::Kind::variadic}};

inline constexpr Input kAggregateInputs[] = {{"data_shape", Input::Kind::shape},
                                             {"data"},
                                             {"index"},
                                             {"source"},
                                             {"source_index", Input::Kind::optional},
                                             {"operand", Input::Kind::optional},
                                             {"reset_value", Input::Kind::optional},
                                             {"offsets", Input::Kind::optional},
                                             {"order", Input::Kind::optional}};

inline constexpr Input kSoftmaxInputs[] = {{"rows", Input::Kind::shape},
                                           {"index"},
                                           {"scores"},
                                           {"floor"},
                                           {"epsilon"},
                                           {"offsets", Input::Kind::optional},
                                           {"order", Input::Kind::optional}};

// A type that such a tensor can hold, where only the bits matter.
inline DType imitated_by(DType storage) {
  return storage == DType::u16 ? DType::bf16 : storage == DType::u8 ? DType::e4m3 : storage;
}

// The text of a Fused node, or of a step of a chain.
ir::Program elementwise_program(std::string_view text);

// The text of a Rows node.
NodeProgram row_program(std::string_view text, std::vector<DType> input_types);

NodeProgram fused(const Node& node);
NodeProgram rows(const Node& node);
NodeProgram aggregate(const Node& node);
NodeProgram segment_softmax(const Node& node);
NodeProgram chain(const Node& node);
NodeProgram conditional(const Node& node);

}  // namespace ortweld::upgrade

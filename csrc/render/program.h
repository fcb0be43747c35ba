// Turns a program into CUDA source. Only numbers and names from this library's own tables reach
// the source, never a model's text. It needs no CUDA toolkit.
#pragma once

#include <string>

#include "core/program.h"
#include "cuda/fused_abi.h"

namespace ortweld::cuda {

// The kernels in a rendered program, from the fastest to the most general.
enum class Variant { dense, strided, any };
inline constexpr const char* kKernelNames[] = {"fused_dense", "fused_strided", "fused_any"};

// From benchmarks/strategies.py.
inline constexpr StrategyChoice kStrategies[] = {
    {45, Strategy::compact}, {6, Strategy::branch}, {0, Strategy::predicate}};

struct Geometry {
  int block_threads;
  int pack_length;  // elements per thread, except in Variant::any
};

// Pieces that stages are rendered from too.
std::string_view type_name(DType type);
std::string constant_expression(const Instruction& constant);
std::string expression(const Instruction& instruction, std::span<const std::string> operands);

Geometry geometry_of(const Program& program);

// Each kernel takes one struct of 8-byte words: the input pointers, the output pointers, a Meeting
// pointer, and for each pass a Space followed by the strides of at least one input.
std::string render(const Program& program);

}  // namespace ortweld::cuda

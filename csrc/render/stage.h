// Turns a stage of a row program into CUDA source, under the same rules as render/program.h.
#pragma once

#include <string>

#include "core/stage.h"

namespace ortweld::cuda {

// What the addresses of all of a run's tensors are multiples of.
enum class Alignment { elements, packs };

// What a stage's source depends on besides the stage.
struct StageVariant {
  Alignment alignment = Alignment::packs;
  int shared_bytes = 227 << 10;  // the most that a block may have
};

inline constexpr const char* kWalkKernel = "walk_positions";
inline constexpr const char* kJoinKernel = "join_runs";
inline constexpr const char* kPackKernel = "pack_matrices";

// A stage has kWalkKernel. With a plan, kJoinKernel runs after it, with a row of blocks for each
// total. If its matrices overflow, kPackKernel runs first. They all take the same arguments.
struct RenderedStage {
  std::string source;
  int lanes;          // that share a position
  int positions;      // that a thread has in flight
  int totals;         // packs that a thread accumulates
  int partial_bytes;  // that a run keeps of a row
  int threads;        // of a block
  int shared_bytes;
  int overflow_bytes;
  bool has_products;  // each block then copies the matrices once, and stays for all its work
};

// Before a source, it keeps float32 products off the tensor cores.
inline constexpr const char* kWithoutTf32 = "#define ORTWELD_WITHOUT_TF32\n";

// Whether its rows are wider than any that can be rendered.
bool is_too_wide(const Stage& stage);

RenderedStage render(const Stage& stage, const StageVariant& variant = {});

}  // namespace ortweld::cuda

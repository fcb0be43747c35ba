// Takes a scan apart. This is the recurrence h = a[t] * h + b[t], which also keeps every h:
//
//     %0 = input f32[T,C]
//     %1 = input f32[T,C]
//     %2 = input f32[C]
//     %3 = scan i64[] %0 0             as many iterations as axis 0 of %0 is long
//     %4 = state f32[C] %3 %2
//     %5 = item f32[C] %3 %0 0 0 1    along axis 0, skipping none, in steps of 1
//     %6 = item f32[C] %3 %1 0 0 1
//     %7 = mul f32[C] %5 %4
//     %8 = add f32[C] %7 %6
//     %9 = last f32[C] %4 %8
//     %10 = stack f32[T,C] %3 %8 0
//     output %9 %10
//
// Its body is an ordinary program, with inputs for %3 to %6. If that is one row kernel, in which no
// position reads another's state, then each position can go through all the iterations alone. Here
// there are C of them. Between iterations, the kernel only moves its pointers.
#pragma once

#include "core/stage.h"
#include "passes/partition.h"

namespace ortweld::passes {

// Numbers called `input` count the body's inputs.
struct Scan {
  Scan(const ir::Program& program, const Storage& stored);

  struct State {
    int input;
    std::optional<int> initial;       // an input. The counter has none, and starts at 0
    std::vector<size_t> finals = {};  // outputs of the whole program
  };
  struct Item {
    int input, tensor, axis;
    int64_t skipped, step;
  };
  struct Stack {
    size_t output;  // of the whole program
    int axis;
    bool is_reversed;
    Shape empty;  // its shape after no iterations
  };

  // Its outputs are each state's next value, and then what each stack takes.
  ir::Program body;
  Storage storage;
  std::vector<int> given;  // the inputs that the whole program has too
  int extent = 0, extent_axis = 0;
  bool has_exact_items = false;  // none of their axes may be longer than the scan
  std::vector<State> states;
  std::optional<int> condition;  // a state's input
  std::vector<Item> items;
  std::vector<Stack> stacks;
};

struct ScanKernel {
  // It has one kernel. Its tensor for a state that all positions share has a copy for each.
  Pipeline pipeline;
  Stage stage;
  bool computes_indices;
};

// Throws TooLarge, with the reason, unless one kernel can run the scan from these shapes on.
ScanKernel scan_kernel(const Scan& scan, Specialized body);

// The same for the shapes that a program claims.
ScanKernel likely_kernel(const ir::Program& program);

}  // namespace ortweld::passes

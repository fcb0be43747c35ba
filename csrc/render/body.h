// The pieces of a stage's source, and the frame that they are set in.
#pragma once

#include "render/stage.h"

namespace ortweld::cuda {

struct Lines {
  template <class... Parts>
  void add(const Parts&... parts) {
    text += concat(parts..., '\n');
  }

  std::string text;
};

// What cuda/rows_prelude.cuh calls a Body. Most pieces are the statements of one of its methods.
struct BodyText {
  Lines tables, members, loaded, share, look_up, load, run, for_totals;
  int lookups = 0, totals = 0, total_bytes = 0;
  int together = 1;  // positions that one call of `run` takes
  int blocks = 1;    // that a multiprocessor should have room for
  bool uses_position = false;
};

std::string assemble(const Stage& stage, const BodyText& body, const RenderedStage& shape);

}  // namespace ortweld::cuda

// Memory in whole cache lines, which only grows. What it gains is zeroed.
#pragma once

#include <vector>

#include "core/dtype.h"

namespace ortweld::cpu {

class TileMemory {
 public:
  char* reserve(int64_t bytes) {
    if (std::ssize(lines_) * 64 < bytes) lines_.resize(ceil_div(bytes, 64));
    return lines_.data()->bytes;
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace ortweld::cpu

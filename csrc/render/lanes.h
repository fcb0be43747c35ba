// How a row's elements lie over the lanes that share a position.
#pragma once

#include <vector>

#include "core/row_program.h"
#include "cuda/rows_abi.h"

namespace ortweld::cuda {

// A number for each lane: mostly, which element of a row one register holds. Inside a loop it has
// a slot for each lane in each iteration: all lanes of the first iteration, then of the second.
struct LaneMap : std::vector<int> {
  using std::vector<int>::vector;

  template <class Function>
  static LaneMap of(int slots, Function&& function) {
    LaneMap map(slots);
    for (int slot = 0; slot < slots; ++slot) map[slot] = function(slot);
    return map;
  }

  template <class Function>
  LaneMap map(Function&& function) const {
    return of(int(size()), [&](int slot) { return function((*this)[slot]); });
  }

  bool is_constant() const;
};

// For `size` elements, in packs of at most `longest`.
Distribution distribute(int size, int lanes, int longest);

// The registers that a fold is computed in. Each group of adjacent lanes works on one result.
struct FoldLayout {
  int group;
  std::vector<LaneMap> results;
};

FoldLayout fold_layout(AroundAxis around, int lanes, int longest);

// The size of the largest value that is not a matrix.
int widest_row(const RowProgram& body);

inline constexpr int kMaxScanLanes = 512;

// How many lanes share a position of a stage without tensor cores: a power of two.
int lanes_for(const RowProgram& body, int longest, bool is_scan);

// The longest pack that divides a row.
inline int pack_length(int size, int longest) { return lesser(size & -size, longest); }

}  // namespace ortweld::cuda

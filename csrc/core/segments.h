// Indices, plans and reductions by row. NVRTC reads this file too.
#pragma once

#include "core/fold.h"

namespace ortweld {

// An int32 or int64 tensor, read in place.
struct IndexArray {
  const void* data = nullptr;
  bool is_int64 = true;

  ORTWELD_INLINE int64_t operator[](int64_t offset) const {
    return is_int64 ? static_cast<const int64_t*>(data)[offset]
                    : static_cast<const int32_t*>(data)[offset];
  }
};

// The index counted from the front, or -1 if it is out of range.
ORTWELD_INLINE int64_t normalize(int64_t index, int64_t limit) {
  if (index < 0) index += limit;
  return uint64_t(index) < uint64_t(limit) ? index : -1;
}

enum class Reduction { none, add, mul, max, min, mean };

template <class T>
ORTWELD_INLINE T reduce(Reduction reduction, T total, T update) {
  switch (reduction) {
    case Reduction::none:
      return update;
    case Reduction::mul:
      return op::mul(total, update);
    case Reduction::max:
      return op::max(total, update);
    case Reduction::min:
      return op::min(total, update);
    default:
      return op::add(total, update);
  }
}

// What a total starts from so as to change nothing, not even the sign of a zero.
template <class T>
ORTWELD_INLINE T identity(Reduction reduction) {
  if (reduction == Reduction::max) return Folder<Fold::max, T>::identity();
  if (reduction == Reduction::min) return Folder<Fold::min, T>::identity();
  return reduction == Reduction::mul ? T(1) : -T(0);
}

// Positions grouped by row in stable order: row r owns order[offsets[r]] to order[offsets[r+1] -
// 1]. It may come from a model, so readers go through these accessors, which keep it in bounds.
struct Plan {
  const int32_t* offsets = nullptr;
  const int32_t* order = nullptr;
  int64_t rows = 0;  // later rows are empty
  int32_t count = 0;

  template <class Row>
  ORTWELD_INLINE int32_t begin(Row row) const {
    return int32_t(lesser(uint32_t(offsets[lesser(row, Row(rows))]), uint32_t(count)));
  }
  ORTWELD_INLINE int32_t position(int32_t slot) const {
    return int32_t(lesser(uint32_t(order[slot]), uint32_t(count - 1)));
  }
};

// The graph counts by adding ones in T, and float32 stops counting at 2^24.
template <class T>
ORTWELD_INLINE Wide<T> counted(int64_t count) {
  const int64_t limit = kSame<T, double> ? count : 1 << 24;
  return round_to<T>(Wide<T>(greater<int64_t>(lesser(count, limit), 1)));
}

// The index of a row program. If it has one entry, that serves every position.
struct RowIndex {
  IndexArray entries;
  int64_t length = 0;

  ORTWELD_INLINE int64_t operator[](int64_t position) const {
    return entries[lesser(position, length - 1)];
  }
};

// What a row program loads from.
struct RowSource {
  const void* data = nullptr;
  int64_t rows = 0;
  int64_t repeats = 1;  // how many positions there are to a row
};

// How a scan moves a source or a target from one iteration to the next.
struct Motion {
  int64_t stride = 0;  // in bytes
  int64_t mask = -1;   // 1 for a state, which goes back and forth between two buffers

  template <class T>
  ORTWELD_INLINE T* at(T* first, int64_t iteration) const {
    return (T*)((char*)first + (iteration & mask) * stride);
  }
};

// What it stores to. The last three are for scatters.
struct RowTarget {
  void* data = nullptr;
  int64_t rows = 0;
  const void* start = nullptr;  // it may be `data`
  const void* reset_value = nullptr;
  bool start_is_scalar = false;
};

}  // namespace ortweld

// What the schedule of moves needs from a processor.
#pragma once

#include "core/device.h"

namespace ortweld {

// The true positions of a mask.
struct TruePositions {
  const Bool* mask;
  int64_t length;
  // How many are true, with any padding.
  int64_t count;
  // On the CPU, those positions. On CUDA, how many are true up to and including each position.
  const void* table;
};

// From [outer, length, width] to [outer, count, width].
struct CompactJob {
  DType type;
  int64_t outer, width;
  const void* source = nullptr;  // without one, each position gives its own number
  void* output = nullptr;
  bool marks_padding = false;  // so an index that is kept must not look like it
};

// Each true position takes the source's next row, and each other one keeps that of the start.
struct MaskedScatterJob {
  DType type;
  int64_t width, source_rows;
  const void* start;  // it may be the output
  const void* source;
  void* output;
  IndexPolicy policy;
};

// What becomes of a position of a window before it is taken as Gather's index.
enum class Bounds { plain, clamp, wrap };

// From [outer, length, inner] to [outer, count, width, inner].
struct WindowJob {
  DType type;
  int64_t outer, length, inner, count, width;
  IndexArray starts;
  Bounds bounds;
  const void* table;
  void* output;
  IndexPolicy policy;

  // The sum overflows as it does in the starts' own type.
  ORTWELD_INLINE int64_t index(int64_t start, int64_t step) const {
    const uint64_t sum = uint64_t(start) + uint64_t(step);
    const int64_t at = starts.is_int64 ? int64_t(sum) : int32_t(sum);
    if (bounds == Bounds::clamp) return lesser(greater<int64_t>(at, 0), length - 1);
    return bounds == Bounds::wrap && at < 0 ? at + length : at;
  }
};

// Each position gets the element of the table that it names.
struct TakeJob {
  DType type;
  Destinations sources;
  const void* table;
  void* output;
  IndexPolicy policy;
};

// A block of updates, which has elements, goes into the output at a corner. Its coordinates count
// from the end where they are negative, as in ScatterND.
struct UpdateJob {
  DType type;
  Reduction reduction;
  int rank;
  int64_t sizes[kMaxScatterRank], block[kMaxScatterRank];
  int64_t inner;  // the elements at one set of coordinates
  const int64_t* corner;
  const void* updates;
  void* output;
  IndexPolicy policy;

  ORTWELD_INLINE int64_t index(int axis, int64_t step) const {
    return int64_t(uint64_t(corner[axis]) + uint64_t(step));
  }
};

class Mover {
 public:
  // Whether so few rows of this width are chosen that moving them beats a select over all.
  virtual bool is_sparse(const Bool* /*mask*/, int64_t /*length*/, int64_t /*width*/) const {
    return false;
  }
  virtual bool is_capturing(Context&) const { return false; }
  // Given a `bound` on the count, a device pads to that and does not wait to learn it.
  virtual TruePositions select(Context&, Device&, const Bool* mask, int64_t length,
                               std::optional<int64_t> bound) const = 0;
  virtual void compact(Context&, const TruePositions&, const CompactJob&) const = 0;
  virtual void masked_scatter(Context&, const TruePositions&, const MaskedScatterJob&) const = 0;
  virtual void read_windows(Context&, const WindowJob&) const = 0;
  virtual void take(Context&, const TakeJob&) const = 0;
  virtual void update_slice(Context&, const UpdateJob&) const = 0;

 protected:
  ~Mover() = default;
};

}  // namespace ortweld

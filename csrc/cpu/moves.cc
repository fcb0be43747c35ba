#include "cpu/moves.h"

#include <algorithm>
#include <numeric>

#include "cpu/indices.h"

namespace ortweld::cpu {
namespace {

constexpr int64_t kBytesPerMove = 1 << 18;  // in one task
constexpr int64_t kFlagsPerTask = 1 << 16;

int64_t grain_for(int64_t row_bytes) { return ceil_div(kBytesPerMove, row_bytes + 16); }

// Calls visitor(bytes), with a constant if that makes a copy one instruction.
template <class Visitor>
void visit_row_bytes(int64_t bytes, Visitor&& visitor) {
  if (bytes == 1) return visitor(std::integral_constant<int64_t, 1>());
  if (bytes == 2) return visitor(std::integral_constant<int64_t, 2>());
  if (bytes == 4) return visitor(std::integral_constant<int64_t, 4>());
  if (bytes == 8) return visitor(std::integral_constant<int64_t, 8>());
  visitor(bytes);
}

// The loop has no branch on a flag, and so also writes the entry after the last one that it keeps.
// Stopping at the last true position keeps it out of the next task's entries.
void list_positions(const Bool* mask, Range range, int64_t* positions) {
  constexpr int kWord = sizeof(uint64_t);
  const auto is_clear = [&](int64_t first) {
    uint64_t flags;
    memcpy(&flags, mask + first, kWord);
    return flags == 0;
  };
  const auto take = [&](int64_t position) {
    *positions = position;
    positions += mask[position] != 0;
  };
  while (range.size() >= kWord && is_clear(range.end - kWord)) range.end -= kWord;
  while (range.size() > 0 && mask[range.end - 1] == 0) --range.end;
  for (; range.size() >= kWord; range.begin += kWord) {
    if (is_clear(range.begin)) continue;
    for (int k = 0; k < kWord; ++k) take(range.begin + k);
  }
  for (; range.size() > 0; ++range.begin) take(range.begin);
}

// Fails unless both ends of the block lie in the axis.
void check_run(const UpdateJob& job, int axis) {
  for (int64_t step : {int64_t(0), job.block[axis] - 1}) {
    const int64_t index = job.index(axis, step);
    if (normalize(index, job.sizes[axis]) < 0) fail_on_index(index, job.sizes[axis]);
  }
}

void apply_run(const UpdateJob& job, int64_t to, int64_t from, int64_t count) {
  if (job.reduction == Reduction::none) {
    const int64_t size = size_of(job.type);
    memcpy(static_cast<char*>(job.output) + to * size,
           static_cast<const char*>(job.updates) + from * size, count * size);
    return;
  }
  visit_reducible(job.type, [&](auto tag) {
    using T = Wide<decltype(tag)>;  // the verifier lets no 16-bit type reduce
    T* target = static_cast<T*>(job.output) + to;
    const T* updates = static_cast<const T*>(job.updates) + from;
    const Reduction reduction = job.reduction;
    for (int64_t k = 0; k < count; ++k) target[k] = reduce(reduction, target[k], updates[k]);
  });
}

// A line of the block runs along its last axis.
void update_line(const UpdateJob& job, int64_t line) {
  const int last = job.rank - 1;
  const int64_t length = job.block[last];
  int64_t offset = 0;
  int64_t stride = job.sizes[last];
  int64_t rest = line;
  for (int axis = last - 1; axis >= 0; --axis) {
    offset += stride * normalize(job.index(axis, rest % job.block[axis]), job.sizes[axis]);
    stride *= job.sizes[axis];
    rest /= job.block[axis];
  }
  // A line that begins at a negative coordinate may go on from the front.
  for (int64_t done = 0; done < length;) {
    const int64_t first = normalize(job.index(last, done), job.sizes[last]);
    const int64_t count = lesser(length - done, job.sizes[last] - first);
    apply_run(job, (offset + first) * job.inner, (line * length + done) * job.inner,
              count * job.inner);
    done += count;
  }
}

// The index has been checked.
template <class T, class Index>
void take_range(const TakeJob& job, const Index* index, Range positions) {
  const Destinations& sources = job.sources;
  const int last = sources.rank - 1;
  const int64_t length = sources.sizes[last], limit = sources.limits[0], step = sources.steps[0];
  const int64_t index_stride = sources.index_strides[last], stride = sources.row_strides[last];
  for (int64_t first = positions.begin; first < positions.end;) {
    const int64_t count = lesser(positions.end - first, length - first % length);
    const Destinations::Place place = sources.locate(first);
    const T* line = static_cast<const T*>(job.table) + place.base_row;
    T* output = static_cast<T*>(job.output) + first;
    const auto entry = [&](int64_t k) {
      const int64_t given = index[place.index_offset + k];
      return given + (given >> 63 & limit);
    };
    if (index_stride == 1 && stride == 0 && step == 1) {
#pragma GCC unroll 4
      for (int64_t k = 0; k < count; ++k) output[k] = line[entry(k)];
    } else {
      for (int64_t k = 0; k < count; ++k)
        output[k] = line[k * stride + entry(k * index_stride) * step];
    }
    first += count;
  }
}

class CpuMover final : public Mover {
 public:
  // A sample decides, since both ways give the same bits. Its step is odd, so that it does not
  // keep to one column.
  bool is_sparse(const Bool* mask, int64_t length, int64_t width) const override {
    constexpr int64_t kSamples = 256, kLeastElements = 1 << 14;
    if (length * width < kLeastElements) return false;
    const int64_t step = length / kSamples | 1;
    int64_t count = 0;
    for (int64_t k = 0; k < length; k += step) count += mask[k] != 0;
    return count * step < length * width / (4 * width + 12);
  }

  TruePositions select(Context& context, Device&, const Bool* mask, int64_t length,
                       std::optional<int64_t>) const override {
    std::vector<int64_t> before(ceil_div(length, kFlagsPerTask) + 1);
    parallel_ranges(context, length, kFlagsPerTask, [&](Range range) {
      int32_t count = 0;
      for (int64_t k = range.begin; k < range.end; ++k) count += mask[k] != 0;
      before[range.begin / kFlagsPerTask + 1] = count;
    });
    std::partial_sum(before.begin(), before.end(), before.begin());
    int64_t* positions = context.scratch_array<int64_t>(before.back());
    parallel_ranges(context, length, kFlagsPerTask, [&](Range range) {
      list_positions(mask, range, positions + before[range.begin / kFlagsPerTask]);
    });
    return {mask, length, before.back(), positions};
  }

  void compact(Context& context, const TruePositions& kept, const CompactJob& job) const override {
    const auto* positions = static_cast<const int64_t*>(kept.table);
    if (job.source == nullptr) {
      std::copy_n(positions, kept.count, static_cast<int64_t*>(job.output));
      return;
    }
    visit_row_bytes(job.width * size_of(job.type), [&](auto bytes) {
      parallel_ranges(context, kept.count, grain_for(bytes * job.outer), [=](Range range) {
        for (int64_t line = 0; line < job.outer; ++line) {
          const char* source = static_cast<const char*>(job.source) + line * kept.length * bytes;
          char* output = static_cast<char*>(job.output) + line * kept.count * bytes;
          for (int64_t k = range.begin; k < range.end; ++k)
            memcpy(output + k * bytes, source + positions[k] * bytes, bytes);
        }
      });
    });
  }

  void masked_scatter(Context& context, const TruePositions& kept,
                      const MaskedScatterJob& job) const override {
    constexpr int64_t kLongRow = 256;
    if (kept.count > job.source_rows) fail_on_index(job.source_rows, job.source_rows);
    const auto* positions = static_cast<const int64_t*>(kept.table);
    const char* source = static_cast<const char*>(job.source);
    char* output = static_cast<char*>(job.output);
    visit_row_bytes(job.width * size_of(job.type), [&](auto bytes) {
      const auto keep = [&](int64_t first, int64_t end) {
        if (job.start == job.output) return;
        const char* start = static_cast<const char*>(job.start);
        memcpy(output + first * bytes, start + first * bytes, (end - first) * bytes);
      };
      parallel_ranges(context, kept.length, grain_for(bytes), [&](Range range) {
        const int64_t first =
            std::lower_bound(positions, positions + kept.count, range.begin) - positions;
        const int64_t end =
            std::lower_bound(positions, positions + kept.count, range.end) - positions;
        // Short rows are cheaper to copy all at once, and then to overwrite in the cache.
        const bool copies_gaps = bytes >= kLongRow;
        int64_t done = range.begin;
        if (!copies_gaps) keep(range.begin, range.end);
        for (int64_t k = first; k < end; ++k) {
          if (copies_gaps) keep(done, positions[k]);
          memcpy(output + positions[k] * bytes, source + k * bytes, bytes);
          done = positions[k] + 1;
        }
        if (copies_gaps) keep(done, range.end);
      });
    });
  }

  void read_windows(Context& context, const WindowJob& job) const override {
    const auto is_inside = [&](int64_t start) {
      return start >= 0 && start <= job.length - job.width;
    };
    for (int64_t k = 0; k < job.count; ++k) {
      for (int64_t step = 0; !is_inside(job.starts[k]) && step < job.width; ++step) {
        const int64_t index = job.index(job.starts[k], step);
        if (normalize(index, job.length) < 0) fail_on_index(index, job.length);
      }
    }
    const int64_t bytes = job.inner * size_of(job.type);
    if (bytes == 0) return;
    parallel_ranges(context, job.outer * job.count, grain_for(job.width * bytes), [&](Range range) {
      int64_t line = range.begin / job.count;
      int64_t k = range.begin % job.count;
      for (int64_t window = range.begin; window < range.end; ++window) {
        const char* table = static_cast<const char*>(job.table) + line * job.length * bytes;
        char* output = static_cast<char*>(job.output) + window * job.width * bytes;
        const int64_t start = job.starts[k];
        if (is_inside(start)) {
          memcpy(output, table + start * bytes, job.width * bytes);
        } else {
          for (int64_t step = 0; step < job.width; ++step) {
            const int64_t row = normalize(job.index(start, step), job.length);
            memcpy(output + step * bytes, table + row * bytes, bytes);
          }
        }
        if (++k < job.count) continue;
        k = 0;
        ++line;
      }
    });
  }

  void take(Context& context, const TakeJob& job) const override {
    check_indices(context, job.sources);
    parallel_ranges(context, job.sources.count, grain_for(size_of(job.type)), [&](Range range) {
      visit_bits(job.type, [&](auto tag) {
        visit_index(job.sources.index,
                    [&](const auto* index) { take_range<decltype(tag)>(job, index, range); });
      });
    });
  }

  void update_slice(Context& context, const UpdateJob& given) const override {
    UpdateJob job = given;
    bool overlaps = false;
    for (int axis = 0; axis < job.rank; ++axis) {
      check_run(job, axis);
      overlaps |= job.block[axis] > job.sizes[axis];
    }
    // Last axes that the block spans make its lines longer.
    for (int last = job.rank - 1; last > 0; --last) {
      if (job.corner[last] != 0 || job.block[last] != job.sizes[last]) break;
      job.inner *= job.sizes[last];
      job.rank = last;
    }
    const int64_t lines = Shape(job.block, job.block + job.rank - 1).count();
    const int64_t bytes = job.block[job.rank - 1] * job.inner * size_of(job.type);
    parallel_ranges(context, lines, overlaps ? lines : grain_for(bytes), [&](Range range) {
      for (int64_t line = range.begin; line < range.end; ++line) update_line(job, line);
    });
  }
};

}  // namespace

const Mover& mover() {
  static const CpuMover kMover;
  return kMover;
}

}  // namespace ortweld::cpu

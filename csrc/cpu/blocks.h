// Parts of matrices, and the loops that multiply them.
#pragma once

#include "core/dtype.h"

namespace ortweld::cpu {

struct Range {
  int64_t begin, end;

  ORTWELD_INLINE int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Strides count elements.
struct Block {
  const char* data;
  DType type;
  int64_t rows, columns, row_stride, column_stride;

  ORTWELD_INLINE Block part(Range kept_rows, Range kept_columns) const {
    const int64_t first = kept_rows.begin * row_stride + kept_columns.begin * column_stride;
    return {data + first * size_of(type), type,       kept_rows.size(),
            kept_columns.size(),          row_stride, column_stride};
  }
  ORTWELD_INLINE bool is_dense() const {
    return (columns == 1 || column_stride == 1) && (rows == 1 || row_stride == columns);
  }
  ORTWELD_INLINE Block flipped() const {
    return {data, type, columns, rows, column_stride, row_stride};
  }
};

// Runs of memory that will be read next. They are fetched a few lines at a time, between
// multiplications, since a burst would stall.
struct Prefetcher {
  const char* data = nullptr;
  int64_t runs = 0, bytes = 0, stride = 0, done = 0;
  const Prefetcher* then = nullptr;  // which has some runs

  ORTWELD_INLINE int lines_per_step(int64_t steps) const {
    int64_t lines = 0;
    for (const Prefetcher* each = this; each; each = each->then)
      lines += each->runs * ceil_div(each->bytes, 64);
    return int(ceil_div(lines, steps));
  }
  ORTWELD_INLINE Prefetcher share(int64_t k, int64_t shares) const {
    const int64_t first = runs * k / shares;
    return {data + first * stride, runs * (k + 1) / shares - first, bytes, stride};
  }
  // `next` must outlive the result.
  ORTWELD_INLINE Prefetcher before(const Prefetcher& next) const {
    if (runs == 0) return next;
    return {data, runs, bytes, stride, done, next.runs > 0 ? &next : nullptr};
  }
  ORTWELD_INLINE void fetch(int lines) {
    for (; lines > 0 && runs > 0; --lines) {
      __builtin_prefetch(data + done, 0, 2);
      done += 64;
      if (done < bytes) continue;
      done = 0;
      data += stride;
      if (--runs == 0 && then) *this = *then;
    }
  }
};

// Factors as a Microkernel has packed them. `out` has room for whole units of rows and columns.
struct PackedProduct {
  const char *left, *right;
  int rows, depth, columns;
  float* out;
  int64_t out_stride;
  bool accumulates;
  Prefetcher prefetcher;
  int64_t left_stride = 0;  // if the left factor is read in place, in bytes
};

// One way to multiply many rows. Both factors are packed a block at a time, into a thread's cache,
// so weights are held only as the model has them.
struct Microkernel {
  const char* name;
  int row_unit, column_unit, depth_unit;
  int max_depth;                // of a block. Those for pairs take more, but are tuned for this
  int strip_depth, strip_rows;  // of a block, and of a tile, for a right factor in strips
  int dotted_rows;              // up to which `dots` beats packing the right factor
  int element_bytes;
  int left_row_bytes;  // what a row of a block takes at most, packed
  // The left factor needs no packing if its rows are dense and come in whole units, and its depth
  // is a multiple of this. With 0 it always does.
  int unpacked_depth_unit;
  void (*pack_left)(const Block&, char* out);
  void (*pack_right)(const Block&, char* out);
  void (*multiply)(const PackedProduct&);
  // For a right factor that is used once. It passes through `panel`, which stays in L1 and has room
  // for one unit of columns.
  void (*multiply_unpacked)(const Block& right, const PackedProduct&, char* panel);
  // For a right factor that the model stores in strips. Each row of `strips` is one.
  void (*multiply_strips)(const Block& strips, const PackedProduct&, char* panel);
  // Around any calls of those three.
  void (*begin)();
  void (*end)();
};

// For bf16 factors, taken two depths at a time. The first two are null without AVX-512.
struct Bf16Microkernels {
  const Microkernel *amx, *avx512_bf16;
  const Microkernel* emulated;  // AMX's instructions in software, to test the rest without them
};

// `out` = `a`[m, b.rows] x `b`, for a few rows in float32.
using FewRowsLoop = void (*)(const Block& b, const float* a, int64_t a_stride, int64_t m,
                             float* out, int64_t out_stride);

// Beyond this many rows, a product's arithmetic takes longer than reading its weights.
inline constexpr int kMemoryBoundRows = 4;

// Up to this many, `stream` beats packing the right factor.
inline constexpr int kStreamedRows = 8;

// The float32 products keep the sums of this many rows in registers.
inline constexpr int kProductRows = 6;

// What 32 bits of a factor hold: one depth, or two in bf16. AVX512-BF16 multiplies `pairs` as they
// are, and `split_pairs` are widened in registers.
enum class Lanes { floats, pairs, split_pairs };

// Dense factors that were bf16, and a dense result in bf16.
struct RoundedProduct {
  static constexpr int kMaxDepth = 192;
  // Past its end, each factor has this many more rows and elements, which may be read.
  static constexpr int kSlack = 16;

  const float *left, *right;
  int64_t rows, depth, columns;
  uint16_t* out;
  const char* next;  // later rows of the left factor in bf16, to prefetch
  Lanes lanes;       // with pairs, `depth` counts those
};

inline constexpr int kWinogradTaps = 9;

// A patch of a convolution's results, in squares of 2x2.
struct Squares {
  int64_t down, across;

  ORTWELD_INLINE int64_t count() const { return down * across; }
  // Of the pixels that they read in a channel.
  ORTWELD_INLINE int64_t pitch() const { return 2 * across + 2; }
  ORTWELD_INLINE int64_t area() const { return (2 * down + 2) * pitch(); }
};

// Matrices that lie `stride` apart.
struct Planes {
  float* data;
  int64_t row_stride, stride;
};

struct MatMulLoops {
  Microkernel in_float32;
  FewRowsLoop dots;    // where b's columns are dense
  FewRowsLoop stream;  // where its rows are
  FewRowsLoop strips;  // where it is stored in strips, each of which is a row of the block
  // out[m, n] = a[m, k] x b[k, n], all dense and small enough to stay in cache. With `scratch` as
  // large as `a`, subnormals in that take no longer.
  void (*small)(float* out, const float* a, const float* b, int m, int k, int n, float* scratch);
  // Winograd's transforms. These two make 16 left and 16 right factors, packed for `in_float32`.
  void (*spread_filters)(const Block& filters, Planes out);
  void (*spread_image)(const uint16_t* padded, int64_t channels, Squares, Planes out);
  // Makes two planes, of the squares' upper and lower results, and tells whether all are finite.
  bool (*collect_sums)(Planes sums, int64_t rows, int64_t squares, Planes out);
  void (*multiply_rounded)(const RoundedProduct&);
};

struct BlockLoops {
  void (*copy)(const Block& from, char* to, int64_t row_stride);
  void (*softmax)(float* row, int64_t n);
  // Every node of a bf16 model ends in one of these. The first gives float32, and the second bf16.
  void (*round_to_bf16)(void* out, const void* floats, const void*, const void*, int n);
  void (*narrow_to_bf16)(void* out, const void* floats, const void*, const void*, int n);
};

}  // namespace ortweld::cpu

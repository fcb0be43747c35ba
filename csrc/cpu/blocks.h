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
  ORTWELD_INLINE Block flipped() const {
    return {data, type, columns, rows, column_stride, row_stride};
  }
};

// Runs of memory that will be read next. They are fetched a few lines at a time, between
// multiplications, since a burst would stall.
struct Prefetcher {
  const char* data = nullptr;
  int64_t runs = 0, bytes = 0, stride = 0, done = 0;

  ORTWELD_INLINE int lines_per_step(int64_t steps) const {
    return int(ceil_div(runs * ceil_div(bytes, 64), steps));
  }
  ORTWELD_INLINE Prefetcher share(int64_t k, int64_t shares) const {
    const int64_t first = runs * k / shares;
    return {data + first * stride, runs * (k + 1) / shares - first, bytes, stride};
  }
  ORTWELD_INLINE void fetch(int lines) {
    for (; lines > 0 && runs > 0; --lines) {
      __builtin_prefetch(data + done, 0, 2);
      done += 64;
      if (done < bytes) continue;
      done = 0;
      data += stride;
      --runs;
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
};

// One way to multiply many rows. Both factors are packed a block at a time, into a thread's cache,
// so weights are held only as the model has them.
struct Microkernel {
  const char* name;
  int row_unit, column_unit, depth_unit;
  int max_depth;    // of a block. Those for pairs take more, but are tuned for this
  int l1_columns;   // of the right factor that fit in L1 at that depth, packed
  int dotted_rows;  // up to which `dots` beats packing the right factor
  int element_bytes;
  int left_row_bytes;  // what a row of a block takes at most, packed
  void (*pack_left)(const Block&, char* out);
  void (*pack_right)(const Block&, char* out);
  void (*multiply)(const PackedProduct&);
  // Around any calls of `multiply`.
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

struct MatMulLoops {
  Microkernel in_float32;
  FewRowsLoop dots;    // where b's columns are dense
  FewRowsLoop stream;  // where its rows are
  // out[m, n] = a[m, k] x b[k, n], all dense and small enough to stay in cache. `scratch` is as
  // large as `a`.
  void (*small)(float* out, const float* a, const float* b, int m, int k, int n, float* scratch);
};

struct BlockLoops {
  void (*copy)(const Block& from, char* to, int64_t row_stride);
  void (*softmax)(float* row, int64_t n);
};

}  // namespace ortweld::cpu

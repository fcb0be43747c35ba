// Products of bf16 factors on the instructions that take two depths at a time.
//
// Both factors are packed as tiles of 16 lines of 64 bytes. On the left a line is 32 depths of one
// row. On the right it is two depths of each of 16 columns. A strip of 16 rows or columns has its
// tiles one after another.
#include "cpu/simd/packing.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

constexpr int kStrip = 16, kStep = 32, kLineBytes = 64, kTileBytes = kStrip * kLineBytes;
constexpr int kHalves = 2 * kLanes;

using Halves = uint16_t __attribute__((vector_size(kRegisterBytes)));
using Pairs = uint32_t __attribute__((vector_size(kRegisterBytes)));

ORTWELD_INLINE int64_t strip_bytes(int64_t depth) { return ceil_div(depth, kStep) * kTileBytes; }

// A register's worth of a row, with zeros for what lies outside the block.
ORTWELD_INLINE Halves load(const Block& block, int64_t row, int64_t column) {
  Halves halves = {};
  const int64_t count = block.columns - column;
  if (row >= block.rows || count <= 0) return halves;
  const uint16_t* from = reinterpret_cast<const uint16_t*>(block.data) + row * block.row_stride +
                         column * block.column_stride;
  if (count >= kHalves && block.column_stride == 1) [[likely]] {
    memcpy(&halves, from, sizeof(halves));
    return halves;
  }
#ifdef __AVX512F__
  if (block.column_stride == 1) return Halves(_mm512_maskz_loadu_epi16((1u << count) - 1, from));
#endif
  uint16_t some[kHalves];
  gather_padded<kHalves>(some, from, count, block.column_stride);
  memcpy(&halves, some, sizeof(halves));
  return halves;
}

template <class V>
ORTWELD_INLINE void store(char* to, V vector) {
  *reinterpret_cast<V*>(to) = vector;
}

// Calls pack(read), where read(row, column) gives a register's worth of the block. One that is
// dense and needs no padding is read without any test.
template <class Pack>
ORTWELD_INLINE void reading(const Block& given, Pack pack) {
  const Block block = given;
  if (block.column_stride != 1 || block.rows % kStep != 0 || block.columns % kStep != 0)
    return pack([&](int64_t row, int64_t column) { return load(block, row, column); });
  pack([&](int64_t row, int64_t column) {
    Halves halves;
    memcpy(&halves, block.data + 2 * (row * block.row_stride + column), sizeof(halves));
    return halves;
  });
}

void pack_left(const Block& block, char* out) {
  const int64_t strip = strip_bytes(block.columns), depth = strip / kTileBytes * kStep;
  const int64_t rows = ceil_div(block.rows, 2 * kStrip) * 2 * kStrip;
  reading(block, [=](auto read) {
    for (int64_t row = 0; row < rows; ++row) {
      char* line = out + row / kStrip * strip + row % kStrip * kLineBytes;
      for (int64_t d = 0; d < depth; d += kStep, line += kTileBytes) {
        for (int k = 0; k < kStep; k += kHalves) store(line + 2 * k, read(row, d + k));
      }
    }
  });
}

template <int kHalf>
struct Interleaved {
  static constexpr int at(int k) { return kHalf * kLanes + k / 2 + k % 2 * kHalves; }
};

void pack_right(const Block& block, char* out) {
  const int64_t strip = strip_bytes(block.rows), depth = strip / kTileBytes * kStep;
  const int64_t columns = ceil_div(block.columns, 2 * kStrip) * 2 * kStrip;
  const auto place = [=](int64_t column) {
    return out + column / kStrip * strip + column % kStrip * sizeof(uint32_t);
  };
  if (block.row_stride != 1 || block.column_stride == 1) {
    return reading(block, [=](auto read) {
      for (int64_t column = 0; column < columns; column += kHalves) {
        char *low = place(column), *high = place(column + kLanes);
#pragma GCC unroll 2
        for (int64_t line = 0; line < depth / 2; ++line) {
          const Halves even = read(2 * line, column), odd = read(2 * line + 1, column);
          store(low + line * kLineBytes, shuffle<Interleaved<0>>(even, odd));
          store(high + line * kLineBytes, shuffle<Interleaved<1>>(even, odd));
        }
      }
    });
  }
  reading(block.flipped(), [=](auto read) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      char* line = place(column);
      for (int64_t d = 0; d < depth; d += kHalves) {
        Pairs pairs[kLanes];
#pragma GCC unroll 16
        for (int k = 0; k < kLanes; ++k) pairs[k] = Pairs(read(column + k, d));
        transpose(pairs);
#pragma GCC unroll 16
        for (int k = 0; k < kLanes; ++k, line += kLineBytes) store(line, pairs[k]);
      }
    }
  });
}

// All of a product's rows, times two strips of columns.
struct Panel {
  const PackedProduct& product;
  const char* right;
  int64_t apart;  // of the strips, in bytes
  int columns;
  float* out;
  Prefetcher& prefetcher;
  int lines;  // to fetch for each 32 rows and depths
};

// Where the left factor's tiles lie, in bytes.
struct LeftStrides {
  int64_t line, tile, strip;
};

ORTWELD_INLINE LeftStrides left_strides(const PackedProduct& product) {
  if (product.left_stride) return {product.left_stride, kLineBytes, kStrip * product.left_stride};
  return {kLineBytes, kTileBytes, strip_bytes(product.depth)};
}

template <int... kTiles, class Unit>
ORTWELD_INLINE void zero(Unit& unit) {
  (unit.template zero<kTiles>(), ...);
}

// Only strips gain by staying in L1 for the next rows.
template <int kTile, bool kInStrips, class Unit>
ORTWELD_INLINE void load_right(Unit& unit, const char* from) {
  if constexpr (kInStrips) return unit.template load<kTile>(from, kLineBytes);
  unit.template stream<kTile>(from, kLineBytes);
}

// They arrive faster side by side.
ORTWELD_INLINE void fetch_two_runs(Prefetcher& runs, int lines) {
  for (; lines > 0 && runs.done < runs.bytes; lines -= 2, runs.done += kLineBytes) {
    __builtin_prefetch(runs.data + runs.done, 0, 2);
    __builtin_prefetch(runs.data + runs.stride + runs.done, 0, 2);
  }
}

// Tiles 0 to 3 hold 32 x 32 sums, 4 and 5 the left factor, and 6 and 7 the right.
//
// A shared Xeon often throttles this loop to a fifth of its speed. With zeroings of idle tiles
// between the instructions it keeps nearly half, and a core at full speed loses nothing.
// benchmarks/amx_loop.c measures both.
template <class Unit, bool kInStrips>
void multiply_tiles(const Panel& panel) {
  Unit unit;
  const PackedProduct& product = panel.product;
  const int64_t strip = strip_bytes(product.depth), stride = product.out_stride * sizeof(float);
  // The unit's instructions would have anything in memory read again.
  Prefetcher prefetcher = panel.prefetcher;
  const int lines = panel.lines;
  const char *right = panel.right, *second = right + panel.apart;
  const LeftStrides apart = left_strides(product);
  for (int row = 0; row < product.rows; row += 2 * kStrip) {
    const char* left = product.left + row / kStrip * apart.strip;
    char* top = reinterpret_cast<char*>(panel.out) + row * stride;
    char* bottom = top + kStrip * stride;
    if (product.accumulates) {
      unit.template load<0>(top, stride);
      unit.template load<1>(top + kLineBytes, stride);
      unit.template load<2>(bottom, stride);
      unit.template load<3>(bottom + kLineBytes, stride);
    } else {
      zero<0, 1, 2, 3>(unit);
    }
    for (int64_t k = 0; k < strip; k += kTileBytes, left += apart.tile) {
      unit.template stream<4>(left, apart.line);
      zero<6>(unit);
      load_right<6, kInStrips>(unit, right + k);
      zero<5>(unit);
      unit.template multiply<0, 4, 6>();
      load_right<7, kInStrips>(unit, second + k);
      zero<5, 5>(unit);
      unit.template multiply<1, 4, 7>();
      zero<4>(unit);
      kInStrips ? fetch_two_runs(prefetcher, lines) : prefetcher.fetch(lines);
      unit.template stream<5>(left + apart.strip, apart.line);
      zero<4>(unit);
      unit.template multiply<3, 5, 7>();
      zero<7>(unit);
      unit.template multiply<2, 5, 6>();
      zero<6>(unit);
    }
    unit.template store<0>(top, stride);
    unit.template store<1>(top + kLineBytes, stride);
    unit.template store<2>(bottom, stride);
    unit.template store<3>(bottom + kLineBytes, stride);
  }
  panel.prefetcher = prefetcher;
}

struct EmulatedUnit {
  uint32_t tiles[8][kStrip][kStrip];

  // The hardware takes and gives subnormals as zeros.
  static ORTWELD_INLINE float flushed(uint32_t bits) {
    return bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
  }

  template <int kTile>
  void zero() {
    memset(tiles[kTile], 0, kTileBytes);
  }
  template <int kTile>
  void load(const char* from, int64_t stride) {
    for (int k = 0; k < kStrip; ++k) memcpy(tiles[kTile][k], from + k * stride, kLineBytes);
  }
  template <int kTile>
  void stream(const char* from, int64_t stride) {
    load<kTile>(from, stride);
  }
  template <int kTile>
  void store(char* to, int64_t stride) {
    for (int k = 0; k < kStrip; ++k) memcpy(to + k * stride, tiles[kTile][k], kLineBytes);
  }
  template <int kSums, int kLeft, int kRight>
  void multiply() {
    for (int row = 0; row < kStrip; ++row) {
      for (int d = 0; d < kStrip; ++d)
        add(tiles[kSums][row], tiles[kLeft][row][d], tiles[kRight][d]);
    }
  }
  [[gnu::noinline]] static void add(uint32_t* __restrict sums, uint32_t a, const uint32_t* b) {
    for (int k = 0; k < kStrip; ++k) {
      const float sum = flushed(sums[k]) + flushed(a << 16) * flushed(b[k] << 16) +
                        flushed(a & 0xffff0000) * flushed(b[k] & 0xffff0000);
      sums[k] = bit_cast<uint32_t>(flushed(bit_cast<uint32_t>(sum)));
    }
  }
};

void nothing() {}

// Of the loop over a panel's rows and depths.
ORTWELD_INLINE int64_t steps_of(const PackedProduct& product) {
  return ceil_div(product.rows, 2 * kStrip) * ceil_div(product.depth, kStep);
}

// find(columns) gives the packed strips of those columns.
template <auto kMultiply, class Find>
ORTWELD_INLINE void by_panels(const PackedProduct& product, Find find) {
  const int64_t apart = strip_bytes(product.depth), panels = ceil_div(product.columns, 2 * kStrip);
  Prefetcher prefetcher = product.prefetcher;
  const int lines = prefetcher.lines_per_step(steps_of(product) * panels);
  for (int column = 0; column < product.columns; column += 2 * kStrip) {
    const int columns = lesser(product.columns - column, 2 * kStrip);
    const char* right = find(Range{column, column + columns});
    kMultiply(Panel{product, right, apart, columns, product.out + column, prefetcher, lines});
  }
}

template <auto kMultiply>
void multiply(const PackedProduct& product) {
  by_panels<kMultiply>(product, [&](Range columns) {
    return product.right + columns.begin / kStrip * strip_bytes(product.depth);
  });
}

template <auto kMultiply>
void multiply_unpacked(const Block& right, const PackedProduct& product, char* panel) {
  by_panels<kMultiply>(product, [&](Range columns) {
    pack_right(right.part({0, right.rows}, columns), panel);
    return panel;
  });
}

template <auto kMultiply>
void multiply_strips(const Block& strips, const PackedProduct& product, char*) {
  static_assert(kStrip == kStripColumns && kStep == kStripUnit);
  const int64_t apart = strips.row_stride * sizeof(BFloat16);
  for (int column = 0; column < product.columns; column += 2 * kStrip) {
    const char* right = strips.data + column / kStrip * apart;
    // A deep block would not fit in L2 beside the next, so only the next panel is fetched.
    Prefetcher prefetcher{right + 2 * apart, 2, strip_bytes(product.depth), apart};
    const int lines = prefetcher.lines_per_step(steps_of(product));
    kMultiply(Panel{product, right, apart, 2 * kStrip, product.out + column, prefetcher, lines});
  }
}

// The members of Microkernel that differ between the instructions.
struct Blocking {
  int max_depth, unpacked_depth_unit, strip_depth, strip_rows;
};

// Storing and reloading the tiles of sums costs AMX more than a right factor that overflows L1.
// Strips cost nothing to read again, so their tiles are low enough for a thread to keep its rows.
constexpr Blocking kForTiles{24 * kStep, kStep, 96 * kStep, 128};

template <auto kMultiply, auto kMultiplyStrips>
constexpr Microkernel with(const char* name, Blocking blocking, void (*begin)() = nothing,
                           void (*end)() = nothing) {
  return {.name = name,
          .row_unit = 2 * kStrip,
          .column_unit = 2 * kStrip,
          .depth_unit = kStep,
          .max_depth = blocking.max_depth,
          .strip_depth = blocking.strip_depth,
          .strip_rows = blocking.strip_rows,
          .dotted_rows = 8,
          .element_bytes = 2,
          .left_row_bytes = 2 * blocking.max_depth,
          .unpacked_depth_unit = blocking.unpacked_depth_unit,
          .pack_left = pack_left,
          .pack_right = pack_right,
          .multiply = multiply<kMultiply>,
          .multiply_unpacked = multiply_unpacked<kMultiply>,
          .multiply_strips = multiply_strips<kMultiplyStrips>,
          .begin = begin,
          .end = end};
}

constexpr Microkernel kEmulated =
    with<multiply_tiles<EmulatedUnit, false>, multiply_tiles<EmulatedUnit, true>>("emulated",
                                                                                  kForTiles);

#ifdef __AVX512F__

// As assembly, since GCC 12's intrinsics do not declare the memory that they touch.
struct AmxUnit {
  template <int kTile>
  ORTWELD_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }
  template <int kTile>
  ORTWELD_INLINE void load(const char* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  // For what only passes through L1.
  template <int kTile>
  ORTWELD_INLINE void stream(const char* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  ORTWELD_INLINE void store(char* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kSums, int kLeft, int kRight>
  ORTWELD_INLINE void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
  }
};

void configure_tiles() {
  struct alignas(64) Configuration {
    uint8_t palette[16];
    uint16_t line_bytes[16];
    uint8_t lines[16];
  };
  static constexpr Configuration kFullTiles{
      {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" ::"m"(kFullTiles));
}

void release_tiles() { asm volatile("tilerelease" ::); }

template <int kStrips>
void multiply_by_vectors(const Panel& panel) {
  constexpr int kRows = kStrip / kStrips;
  const PackedProduct& product = panel.product;
  const int64_t strip = strip_bytes(product.depth), stride = product.out_stride;
  const int lines = int(
      ceil_div(panel.lines * ceil_div(product.rows, 2 * kStrip), ceil_div(product.rows, kRows)));
  const LeftStrides apart = left_strides(product);
  for (int row = 0; row < product.rows; row += kRows) {
    const char* left = product.left + row / kStrip * apart.strip + row % kStrip * apart.line;
    __m512 sums[kStrip] = {};
    int pairs_left = (product.depth + 1) / 2;
    for (int64_t tile = 0; tile < strip; tile += kTileBytes, left += apart.tile) {
      panel.prefetcher.fetch(lines);
      const int filled = lesser(kStrip, pairs_left);
      pairs_left -= filled;
      for (int d = 0; d < filled; ++d) {
        const char* line = panel.right + tile + d * kLineBytes;
        const __m512i b[] = {_mm512_loadu_si512(line), _mm512_loadu_si512(line + panel.apart)};
#pragma GCC unroll 16
        for (int k = 0; k < kStrip; ++k) {
          const auto* pairs = reinterpret_cast<const int*>(left + k / kStrips * apart.line);
          sums[k] = add_pairs(sums[k], Vector(_mm512_set1_epi32(pairs[d])), Vector(b[k % kStrips]));
        }
      }
    }
#pragma GCC unroll 16
    for (int k = 0; k < kStrip; ++k) {
      float* out = panel.out + (row + k / kStrips) * stride + k % kStrips * kStrip;
      _mm512_storeu_ps(out, product.accumulates ? sums[k] + _mm512_loadu_ps(out) : sums[k]);
    }
  }
}

void multiply_vectors(const Panel& panel) {
  panel.columns > kStrip ? multiply_by_vectors<2>(panel) : multiply_by_vectors<1>(panel);
}

constexpr Microkernel kAmx = with<multiply_tiles<AmxUnit, false>, multiply_tiles<AmxUnit, true>>(
    "amx", kForTiles, configure_tiles, release_tiles);
// Two strips of the right factor stay in L1.
constexpr Microkernel kVectors =
    with<multiply_vectors, multiply_vectors>("avx512_bf16", {16 * kStep, 2, 96 * kStep, 256});
constexpr Bf16Microkernels kAll{&kAmx, &kVectors, &kEmulated};
#else
constexpr Bf16Microkernels kAll{nullptr, nullptr, &kEmulated};
#endif

}  // namespace

extern const Bf16Microkernels kPairs = kAll;

}  // namespace ortweld::cpu::ORTWELD_ISA

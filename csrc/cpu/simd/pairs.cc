// Products of bf16 factors on the instructions that take two depths at a time.
//
// Both factors are packed as tiles of 16 lines of 64 bytes. On the left a line is 32 depths of one
// row. On the right it is two depths of each of 16 columns. A strip of 16 rows or columns has its
// tiles one after another.
#include "cpu/simd/packing.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

constexpr int kStrip = 16, kStep = 32, kLineBytes = 64, kTileBytes = kStrip * kLineBytes;
// Two strips of the right factor then stay in L1.
constexpr int kMaxDepth = 12 * kStep;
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

void pack_left(const Block& given, char* out) {
  const Block block = given;
  const int64_t strip = strip_bytes(block.columns), depth = strip / kTileBytes * kStep;
  for (int64_t row = 0; row < ceil_div(block.rows, 2 * kStrip) * 2 * kStrip; ++row) {
    char* line = out + row / kStrip * strip + row % kStrip * kLineBytes;
    for (int64_t d = 0; d < depth; d += kHalves) {
      store(line + d / kStep * kTileBytes + d % kStep * 2, load(block, row, d));
    }
  }
}

template <int kHalf>
struct Interleaved {
  static constexpr int at(int k) { return kHalf * kLanes + k / 2 + k % 2 * kHalves; }
};

void pack_right(const Block& given, char* out) {
  const Block block = given;
  const int64_t strip = strip_bytes(block.rows), depth = strip / kTileBytes * kStep;
  const int64_t columns = ceil_div(block.columns, 2 * kStrip) * 2 * kStrip;
  const auto place = [&](int64_t d, int64_t column) {
    return out + column / kStrip * strip + d / 2 * kLineBytes + column % kStrip * sizeof(uint32_t);
  };
  if (block.row_stride != 1 || block.column_stride == 1) {
    for (int64_t d = 0; d < depth; d += 2) {
      for (int64_t column = 0; column < columns; column += kHalves) {
        const Halves even = load(block, d, column), odd = load(block, d + 1, column);
        store(place(d, column), shuffle<Interleaved<0>>(even, odd));
        store(place(d, column + kLanes), shuffle<Interleaved<1>>(even, odd));
      }
    }
    return;
  }
  const Block flipped = block.flipped();
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t d = 0; d < depth; d += kHalves) {
      Pairs pairs[kLanes];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) pairs[k] = Pairs(load(flipped, column + k, d));
      transpose(pairs);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) store(place(d + 2 * k, column), pairs[k]);
    }
  }
}

// Tiles 0 to 3 hold 32 x 32 sums, 4 and 5 the left factor, and 6 and 7 the right.
template <class Unit>
void multiply_tiles(const PackedProduct& product) {
  Unit unit;
  const int64_t strip = strip_bytes(product.depth), stride = product.out_stride * sizeof(float);
  const int64_t steps = ceil_div(product.rows, 2 * kStrip) * ceil_div(product.columns, 2 * kStrip);
  Prefetcher prefetcher = product.prefetcher;
  const int lines = prefetcher.lines_per_step(steps * (strip / kTileBytes));
  const int rows = product.rows, columns = product.columns;
  for (int column = 0; column < columns; column += 2 * kStrip) {
    for (int row = 0; row < rows; row += 2 * kStrip) {
      const char* left = product.left + row / kStrip * strip;
      const char* right = product.right + column / kStrip * strip;
      char* top = reinterpret_cast<char*>(product.out + column) + row * stride;
      char* bottom = top + kStrip * stride;
      if (product.accumulates) {
        unit.template load<0>(top, stride);
        unit.template load<1>(top + kLineBytes, stride);
        unit.template load<2>(bottom, stride);
        unit.template load<3>(bottom + kLineBytes, stride);
      } else {
        unit.zero_sums();
      }
      for (int64_t k = 0; k < strip; k += kTileBytes) {
        unit.template load<4>(left + k, kLineBytes);
        unit.template load<6>(right + k, kLineBytes);
        unit.template multiply<0, 4, 6>();
        unit.template load<7>(right + strip + k, kLineBytes);
        unit.template multiply<1, 4, 7>();
        unit.template load<5>(left + strip + k, kLineBytes);
        unit.template multiply<2, 5, 6>();
        unit.template multiply<3, 5, 7>();
        prefetcher.fetch(lines);
      }
      unit.template store<0>(top, stride);
      unit.template store<1>(top + kLineBytes, stride);
      unit.template store<2>(bottom, stride);
      unit.template store<3>(bottom + kLineBytes, stride);
    }
  }
}

struct EmulatedUnit {
  uint32_t tiles[8][kStrip][kStrip];

  // The hardware takes and gives subnormals as zeros.
  static ORTWELD_INLINE float flushed(uint32_t bits) {
    return bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
  }

  void zero_sums() { memset(tiles, 0, 4 * kTileBytes); }
  template <int kTile>
  void load(const char* from, int64_t stride) {
    for (int k = 0; k < kStrip; ++k) memcpy(tiles[kTile][k], from + k * stride, kLineBytes);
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

constexpr Microkernel with(const char* name, void (*multiply)(const PackedProduct&),
                           void (*begin)() = nothing, void (*end)() = nothing) {
  return {name, 2 * kStrip,    2 * kStrip, kStep,      kMaxDepth, 4 * kStrip, 8,
          2,    2 * kMaxDepth, pack_left,  pack_right, multiply,  begin,      end};
}

constexpr Microkernel kEmulated = with("emulated", multiply_tiles<EmulatedUnit>);

#ifdef __AVX512F__

// As assembly, since GCC 12's intrinsics do not declare the memory that they touch.
struct AmxUnit {
  ORTWELD_INLINE void zero_sums() {
    asm volatile("tilezero %%tmm0; tilezero %%tmm1; tilezero %%tmm2; tilezero %%tmm3" ::);
  }
  template <int kTile>
  ORTWELD_INLINE void load(const char* from, int64_t stride) {
    // The left factor only passes through L1.
    if constexpr (kTile == 4 || kTile == 5) {
      asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile)
                   : "memory");
    } else {
      asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
    }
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

void multiply_vectors(const PackedProduct& product) {
  constexpr int kRows = kStrip / 2;
  const int64_t strip = strip_bytes(product.depth), stride = product.out_stride;
  const int64_t steps = ceil_div(product.rows, kRows) * ceil_div(product.columns, 2 * kStrip);
  Prefetcher prefetcher = product.prefetcher;
  const int lines = prefetcher.lines_per_step(steps);
  for (int column = 0; column < product.columns; column += 2 * kStrip) {
    for (int row = 0; row < product.rows; row += kRows) {
      prefetcher.fetch(lines);
      const char* left = product.left + row / kStrip * strip + row % kStrip * kLineBytes;
      const char* right = product.right + column / kStrip * strip;
      __m512 sums[2 * kRows] = {};
      for (int64_t tile = 0; tile < strip; tile += kTileBytes) {
        for (int d = 0; d < kStrip; ++d) {
          const char* line = right + tile + d * kLineBytes;
          const __m512i b[] = {_mm512_load_si512(line), _mm512_load_si512(line + strip)};
#pragma GCC unroll 16
          for (int k = 0; k < 2 * kRows; ++k) {
            const auto* pairs = reinterpret_cast<const int*>(left + tile + k / 2 * kLineBytes);
            __m512 sum = sums[k];
            asm("vdpbf16ps %2, %1, %0"
                : "+v"(sum)
                : "v"(_mm512_set1_epi32(pairs[d])), "v"(b[k % 2]));
            sums[k] = sum;
          }
        }
      }
#pragma GCC unroll 16
      for (int k = 0; k < 2 * kRows; ++k) {
        float* out = product.out + (row + k / 2) * stride + column + k % 2 * kStrip;
        _mm512_storeu_ps(out, product.accumulates ? sums[k] + _mm512_loadu_ps(out) : sums[k]);
      }
    }
  }
}

constexpr Microkernel kAmx = with("amx", multiply_tiles<AmxUnit>, configure_tiles, release_tiles);
constexpr Microkernel kVectors = with("avx512_bf16", multiply_vectors);
constexpr Bf16Microkernels kAll{&kAmx, &kVectors, &kEmulated};
#else
constexpr Bf16Microkernels kAll{nullptr, nullptr, &kEmulated};
#endif

}  // namespace

extern const Bf16Microkernels kPairs = kAll;

}  // namespace ortweld::cpu::ORTWELD_ISA

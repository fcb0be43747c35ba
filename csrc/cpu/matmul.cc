#include "cpu/matmul.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "core/lines.h"

namespace ortweld::cpu {
namespace {

constexpr int64_t kSumsPerTask = 32 << 10;

enum Bf16Isa : size_t { kFloat32, kEmulated, kAvx512, kAmx };
constexpr std::string_view kIsaNames[] = {"float32", "emulated", "avx512_bf16", "amx"};

#ifdef __x86_64__
bool has_avx512_bf16() { return __builtin_cpu_supports("avx512bf16"); }

// Intel's cores run that instruction slower than the two fused multiply-adds that it replaces.
bool gains_by_avx512_bf16() { return __builtin_cpu_is("amd"); }

// Linux lets a process use the tiles once it has asked, since they enlarge its signal frames.
bool obtain_amx() {
  constexpr unsigned kTilesAndBf16 = 1 << 24 | 1 << 22;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kTilesAndBf16) == kTilesAndBf16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#else
bool has_avx512_bf16() { return false; }
bool gains_by_avx512_bf16() { return false; }
bool obtain_amx() { return false; }
#endif

// Equal tasks, a power of two of them, so that no thread is left to finish alone. The number of
// threads has no say, since it would change the order of the sums.
int64_t depth_per_task(int64_t rows, int64_t depth, int64_t width, int64_t slices) {
  // Each task's sums are added up afterwards.
  const int64_t most = lesser(ceil_div(depth, 32 * rows), ceil_div(64, slices));
  const int64_t wanted = lesser(ceil_div(depth * width, weights_per_task(rows)), most);
  const auto tasks = int64_t(std::bit_floor(uint64_t(wanted)));
  return ceil_div(depth, 4 * tasks) * 4;
}

}  // namespace

Bf16Choice::Bf16Choice() {
  const char* setting = std::getenv("ORTWELD_BF16");
  cap_ = setting && *setting ? parse_choice(setting, kIsaNames, "ORTWELD_BF16") : kAmx;
}

const Microkernel& Bf16Choice::for_type(DType factors) const {
  const Bf16Microkernels& pairs = simd().pairs;
  if (factors != DType::bf16) return simd().matmul.in_float32;
  if (cap_ == kEmulated) return *pairs.emulated;
  if (cap_ >= kAmx && pairs.amx) {
    static const bool has_amx = obtain_amx();
    if (has_amx) return *pairs.amx;
  }
  const bool wants_vectors = cap_ == kAvx512 || (cap_ == kAmx && gains_by_avx512_bf16());
  if (wants_vectors && pairs.avx512_bf16 && has_avx512_bf16()) return *pairs.avx512_bf16;
  return simd().matmul.in_float32;
}

Prefetcher prefetcher_of(Block block) {
  if (block.column_stride != 1) block = block.flipped();
  if (block.column_stride != 1 || block.rows <= 0 || block.columns <= 0) return {};
  const int64_t size = size_of(block.type), skew = reinterpret_cast<uintptr_t>(block.data) % 64;
  return {block.data - skew, block.rows, block.columns * size + skew, block.row_stride * size};
}

void widen(const Block& block, float* out) {
  const BlockLoop loop = simd().elementwise.widen(block.type);
  if (loop == nullptr)
    return simd().blocks.copy(block, reinterpret_cast<char*>(out), block.columns);
  const int64_t count = block.rows * block.columns;
  if (count == 0) return;
  if (block.is_dense() && count <= INT32_MAX)
    return loop(out, block.data, nullptr, nullptr, int(count));
  uint16_t staged[kBlock];
  const int64_t step = greater<int64_t>(kBlock / block.columns, 1);
  for (int64_t row = 0; row < block.rows; row += step) {
    for (int64_t first = 0; first < block.columns; first += kBlock) {
      const Block some = block.part({row, lesser(block.rows, row + step)},
                                    {first, lesser(block.columns, first + kBlock)});
      simd().blocks.copy(some, reinterpret_cast<char*>(staged), some.columns);
      loop(out + row * block.columns + first, staged, nullptr, nullptr,
           int(some.rows * some.columns));
    }
  }
}

// Floats are transposed in registers, and halves are not.
void widen_with_spare(const Block& block, float* out) {
  if (block.is_dense() || block.row_stride != 1) return widen(block, out);
  float* flipped = out + block.rows * block.columns;
  widen(block.flipped(), flipped);
  widen({reinterpret_cast<char*>(flipped), DType::f32, block.rows, block.columns, 1, block.rows},
        out);
}

void stream(Context& context, const Block& left, const Block& right, float* out) {
  const int64_t m = left.rows, k = right.rows, n = right.columns;
  // A task's sums stay in L1.
  const int64_t width =
      lesser(n, round_up(ceil_div(n, ceil_div(n * greater<int64_t>(m, 2), 8192)), 64));
  const int64_t slices = ceil_div(n, width);
  const int64_t depth = depth_per_task(m, k, width, slices), parts = ceil_div(k, depth);
  // An odd number of cache lines, so that its rows do not compete for the same sets.
  const int64_t stride = round_up(n, 32) + 16;
  float* partials = context.scratch_array<float>(parts * m * stride + m * k);
  float* a = partials + parts * m * stride;
  widen(left, a);
  parallel_ranges(context, parts * slices, 1, [&](Range tasks) {
    const int64_t task = tasks.begin;
    const int64_t part = task / slices, column = task % slices * width;
    const Block b = right.part({part * depth, lesser(k, (part + 1) * depth)},
                               {column, lesser(n, column + width)});
    float* sums = partials + part * m * stride + column;
    simd().matmul.stream(b, a + part * depth, k, m, sums, stride);
  });
  parallel_ranges(context, m, ceil_div(kSumsPerTask, parts * n), [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* total = out + row * n;
      std::copy_n(partials + row * stride, n, total);
      for (int64_t part = 1; part < parts; ++part) {
        const float* sums = partials + (part * m + row) * stride;
        for (int64_t j = 0; j < n; ++j) total[j] += sums[j];
      }
    }
  });
}

}  // namespace ortweld::cpu

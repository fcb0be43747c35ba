// Times AMX's innermost loop in L1, as usually written and with the zeroings that ortweld adds.
// It prints a line for each short spell, so that both of a core's speeds may show.
//
//     cc -O2 benchmarks/amx_loop.c -o amx_loop && ./amx_loop
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define LOAD(tile) "tileloaddt1 " #tile "*1024(%0,%1,1), %%tmm" #tile ";"
#define ZERO(tile) "tilezero %%tmm" #tile ";"
#define MULTIPLY(sums, left, right) "tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums ";"

// clang-format off
#define PLAIN \
  LOAD(4) LOAD(6) MULTIPLY(0, 4, 6) LOAD(7) MULTIPLY(1, 4, 7) \
  LOAD(5) MULTIPLY(2, 5, 6) MULTIPLY(3, 5, 7)
#define WITH_ZEROINGS \
  LOAD(4) ZERO(6) LOAD(6) ZERO(5) MULTIPLY(0, 4, 6) LOAD(7) ZERO(5) ZERO(5) MULTIPLY(1, 4, 7) \
  ZERO(4) LOAD(5) ZERO(4) MULTIPLY(3, 5, 7) ZERO(7) MULTIPLY(2, 5, 6) ZERO(6)
// clang-format on

enum { kSteps = 1000, kTurns = 500, kLines = 30 };

static _Alignas(64) uint16_t tiles[8 * 512];

static double nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return 1e9 * now.tv_sec + now.tv_nsec;
}

int main(void) {
  enum { kRequestPermission = 0x1023, kTileData = 18 };
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) {
    fputs("This machine has no AMX.\n", stderr);
    return 1;
  }
  static const _Alignas(64) struct {
    uint8_t palette[16];
    uint16_t line_bytes[16];
    uint8_t lines[16];
  } kFullTiles = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile("ldtilecfg %0" ::"m"(kFullTiles));
  for (int k = 0; k < 8 * 512; ++k) tiles[k] = (0x3f00 + k * 37 % 256) | (k % 3 ? 0 : 0x8000);

  for (int line = 0; line < kLines; ++line) {
    double plain = 0, with_zeroings = 0;
    for (int turn = 0; turn < kTurns; ++turn) {
      const double start = nanoseconds();
      for (int k = 0; k < kSteps; ++k) __asm__ volatile(PLAIN ::"r"(tiles), "r"(64L) : "memory");
      const double middle = nanoseconds();
      for (int k = 0; k < kSteps; ++k)
        __asm__ volatile(WITH_ZEROINGS ::"r"(tiles), "r"(64L) : "memory");
      plain += middle - start;
      with_zeroings += nanoseconds() - middle;
    }
    const double steps = (double)kSteps * kTurns;
    printf("ns a step: %.0f plain, %.0f with zeroings\n", plain / steps, with_zeroings / steps);
  }
}

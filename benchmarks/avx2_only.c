// Hides AVX-512 and AMX from one process, so that stock, PyTorch and ortweld all take their AVX2
// kernels. ORTWELD_CPU_ISA limits only ortweld. It needs Linux, and `cpuid_fault` in /proc/cpuinfo.
//
//     cc -shared -fPIC avx2_only.c -o avx2_only.so
//     LD_PRELOAD=$PWD/avx2_only.so python bf16.py cpu bert768 --no-compile
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static const unsigned short kCpuidInstruction = 0xa20f;

static long allow_cpuid(int allows) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allows); }

static void answer_cpuid(int signal_number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  if (info->si_code != SI_KERNEL || *(unsigned short*)registers[REG_RIP] != kCpuidInstruction) {
    signal(signal_number, SIG_DFL);
    return;
  }
  const unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
  unsigned a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && subleaf == 0) {
    b &= ~0xdc230000u;
    c &= ~0x00005842u;
    d &= ~0x03c0010cu;
  }
  if (leaf == 7 && subleaf == 1) a &= ~0x00000030u;
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
  registers[REG_RIP] += sizeof(kCpuidInstruction);
}

__attribute__((constructor)) static void trap_cpuid(void) {
  const struct sigaction action = {.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, NULL);
  if (allow_cpuid(0) == 0) return;
  perror("cannot trap CPUID");
  exit(1);
}

// The kernels that nvcc compiles ahead of time, a file each.
#pragma once

#include <atomic>

#include "cuda/index_check.h"

namespace ortweld::cuda {

// copy.cu
void copy(cudaStream_t, DType, const void* source, const Layout&, void* target);
void number_rows(cudaStream_t, const NumberingJob&);
const void* zeros();
void post_flag(cudaStream_t, const Bool* flag, Posted* target);

// group.cu. Positions with a bad index belong to no row. `was_sorted` is what the node's last run
// found. It decides only whether this run waits to learn that it can skip the sort.
void group(Context&, const Destinations&, int64_t rows, IndexPolicy, std::atomic<bool>& was_sorted,
           int32_t* offsets, int32_t* order);

// The row that each slot of a plan belongs to, or -1.
const int32_t* find_owners(Context&, const Plan&);

// moves.cu
const Mover& mover();

// scatter_planned.cu: one owner per output row. The same inputs give the same bits.
void scatter_planned(Context&, const ScatterJob&);

// scatter_atomic.cu
void scatter_atomic(Context&, const ScatterJob&, IndexCheck&);

}  // namespace ortweld::cuda

// Checking and grouping indices on the CPU.
#pragma once

#include "cpu/simd.h"

namespace ortweld::cpu {

// Throws for the first of `count` indices that is out of range.
void check_indices(Context& context, IndexArray index, int64_t count, int64_t limit);
void check_indices(Context& context, const Destinations& destinations);

bool repeats_along_rows(Context& context, IndexArray index, int64_t rows, int64_t width);

// Checks the destinations and fills a Plan's arrays. True if the positions were in order already.
bool group(Context& context, const Destinations& destinations, int64_t rows, int32_t* offsets,
           int32_t* order);

// Ranges of rows with about `grain` positions and rows each, or more if that would make very many.
std::vector<Range> split_rows(const Plan& plan, int64_t rows, int64_t grain);

}  // namespace ortweld::cpu

#pragma once

#include "core/device.h"

namespace ortweld::cpu {

bool prefers_plan(const Workload& work);

// Every output element takes its updates in ascending order, whatever the number of threads.
void scatter(Context& context, const ScatterJob& job);

}  // namespace ortweld::cpu

#pragma once

#include "cpu/simd.h"

namespace ortweld::cpu {

// The totals of the rows and columns that one task owns. They lie in the target, unless that is
// narrow. The task adds its updates between making them and `finish`.
class OwnedTotals {
 public:
  OwnedTotals(const Scatter& scatter, const RowTarget& target, const Plan& plan, int64_t width,
              Range rows, Range columns);

  const Totals& get() const { return owned_.totals; }
  void finish() const { simd().scatters.finish(owned_); }

 private:
  OwnedRows owned_;
  std::unique_ptr<float[]> staged_;
};

bool prefers_plan(const Workload& work);

// Every output element takes its updates in ascending order, whatever the number of threads.
void scatter(Context& context, Device& device, const ScatterJob& job);

}  // namespace ortweld::cpu

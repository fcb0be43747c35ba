#include "core/branches.h"

#include "core/device.h"

namespace ortweld {

void copy_to_output(Context& context, Device& device, const Tensor& source, size_t output,
                    const Allocate& allocate) {
  const Tensor target = allocate(output, source.shape);
  require(target.type == source.type, "output ", output, " is declared as ", target.type,
          ", but is ", source.type);
  if (source.bytes() == 0) return;
  device.copy(context, DType::u8, source.data, {{source.bytes()}, {{1}}}, target.data);
}

void Branch::repeat_inputs(Context& context, Device& device, std::span<const Tensor> inputs,
                           const Allocate& allocate) const {
  for (size_t k = 0; k < model.sources.size(); ++k) {
    if (model.sources[k] == NestedModel::kComputed) continue;
    copy_to_output(context, device, inputs[model.sources[k]], k, allocate);
  }
}

void Branch::naming_nodes(const std::function<void()>& action) const {
  try {
    action();
  } catch (const Error& error) {
    fail(with_node_names(error.what(), node_names));
  }
}

}  // namespace ortweld

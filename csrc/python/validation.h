// Checks a node as loading it would, but with no runtime and no processor.
#pragma once

#include <map>
#include <variant>

#include "ops/op.h"

namespace ortweld {

// The first alternative stands for a value of any other type.
using Attributes = std::map<std::string, std::variant<std::monostate, int64_t, float, std::string>>;

// Types are ONNX's numbers, and an input that is left out has none. Throws what the load would.
void validate_node(std::string_view op_type, const Attributes& attributes,
                   const std::vector<std::optional<int>>& inputs, const std::vector<int>& outputs);

}  // namespace ortweld

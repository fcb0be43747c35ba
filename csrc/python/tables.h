#pragma once

#include <string>

namespace ortweld {

// The signatures, opcodes, types and limits, and how the library was built, as a JSON object.
std::string tables_as_json();

}  // namespace ortweld

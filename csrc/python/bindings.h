// The parts of the module ortweld._native. src/ortweld/_native.pyi declares them for type checkers.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace ortweld {

// The signatures, opcodes, types and limits, and how the library was built.
void bind_tables(pybind11::module_& module);

// The tensor IR: its builder, its text and its passes.
void bind_ir(pybind11::module_& module);

// The checks that loading a node makes.
void bind_validation(pybind11::module_& module);

// Arrays over the memory of ONNX Runtime's values.
void bind_arrays(pybind11::module_& module);

// The steps from a program to a GPU's code.
void bind_cuda(pybind11::module_& module);

}  // namespace ortweld

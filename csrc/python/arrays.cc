// NumPy arrays of the types that ONNX Runtime's own bindings cannot hand out.
#include <pybind11/numpy.h>

#include "python/bindings.h"

namespace py = pybind11;

namespace ortweld {

void bind_arrays(py::module_& module) {
  module.def("array_at", [](uintptr_t address, std::vector<py::ssize_t> shape,
                            const py::dtype& type, py::handle owner) {
    return py::array(type, std::move(shape), reinterpret_cast<void*>(address), owner);
  });
}

}  // namespace ortweld

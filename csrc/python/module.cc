// The module links its own copy of the core, so that libortweld.so needs no Python.
#include "core/error.h"
#include "python/bindings.h"

PYBIND11_MODULE(_native, module) {
  pybind11::register_local_exception<ortweld::Error>(module, "ProgramError", PyExc_ValueError);
  ortweld::bind_tables(module);
  ortweld::bind_ir(module);
  ortweld::bind_validation(module);
  ortweld::bind_arrays(module);
  ortweld::bind_cuda(module);
}

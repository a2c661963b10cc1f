// Launching a kernel as a recorded wait. A step makes thousands of launches, and doing this from Python would cost it
// several percent. The driver's entry point comes as an address, so nothing here needs CUDA to build.
#include "bindings/recording.h"

namespace hangsafe::bindings {
namespace {

using LaunchKernel = int (*)(const void* config, void* function, void** parameters, void** extra);  // cuLaunchKernelEx

constexpr size_t kMostParameterBytes = 4096;  // CUDA's limit.
constexpr size_t kMarkBytes = 16;             // An address, and the word that the kernel writes there.

PyObject* launch_kernel(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return guarded([&] {
    if (count != 5 || !PyBytes_Check(arguments[1]) || !PyBytes_Check(arguments[3])) {
      throw py::type_error("launch_kernel takes an entry point, a configuration, a function, parameters and an op");
    }
    const auto launch = reinterpret_cast<LaunchKernel>(PyLong_AsVoidPtr(arguments[0]));
    void* function = PyLong_AsVoidPtr(arguments[2]);
    if (PyErr_Occurred()) throw py::error_already_set();
    size_t size = PyBytes_GET_SIZE(arguments[3]);
    if (size < kMarkBytes || size > kMostParameterBytes) {
      throw py::value_error("a kernel got " + std::to_string(size) + " bytes of parameters, expected 16 to 4096");
    }
    uint64_t parameters[kMostParameterBytes / sizeof(uint64_t)];
    std::memcpy(parameters, PyBytes_AS_STRING(arguments[3]), size);

    std::optional<journal::Wait> wait;
    if (arguments[4] != Py_None) {
      static const journal::Kind kind = journal::intern_kind("driver");
      const journal::Site site = label(arguments[4]);
      parameters[1] |= uint64_t{site} << 32;
      journal::Thread& thread = this_thread();
      wait.emplace(thread, journal::WaitSpec{kind, "kernel launch", site, journal::kUnprovable},
                   edges_to_busy_streams());
    }
    // CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE and CU_LAUNCH_PARAM_END.
    void* extra[] = {reinterpret_cast<void*>(1), parameters, reinterpret_cast<void*>(2), &size, nullptr};
    const char* config = PyBytes_AS_STRING(arguments[1]);
    int status;
    {
      const WithoutGil released;
      status = launch(config, function, nullptr, extra);
    }
    return PyLong_FromLong(status);
  });
}

}  // namespace

void bind_launch(py::module_& module) {
  static PyMethodDef functions[] = {{"launch_kernel", as_method(launch_kernel), METH_FASTCALL}, {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw py::error_already_set();
}

}  // namespace hangsafe::bindings

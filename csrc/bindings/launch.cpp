// Launching a kernel as a recorded wait, for the classes of hangsafe/_device/cuda. A step makes thousands of launches,
// which in Python would take a sixth of its time. The driver's entry point comes as an address, so it builds without
// CUDA.
#include "bindings/recording.h"

namespace hangsafe::bindings {
namespace {

using LaunchKernel = int (*)(const void* config, void* function, void** parameters, void** extra);  // cuLaunchKernelEx

struct LaunchConfig {  // CUlaunchConfig
  unsigned grid[3], block[3], shared_bytes;
  uint64_t stream;
  const void* attributes;
  unsigned attribute_count;
};

constexpr uint64_t kEarly[9] = {6, 1};  // A CUlaunchAttribute: PROGRAMMATIC_STREAM_SERIALIZATION, allowed.

#define NAME(text)                                             \
  [] {                                                         \
    static PyObject* name = PyUnicode_InternFromString(#text); \
    return py::handle(name);                                   \
  }()

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A deferred array's attributes run Python code.
py::object attribute(py::handle owner, py::handle name) {
  return checked(parked_at_exit([&] { return PyObject_GetAttr(owner.ptr(), name.ptr()); }));
}

int64_t integer(py::handle number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

bool is_true(const py::object& value) {
  return PyObject_IsTrue(value.ptr()) > 0;
}

void count_up(py::handle owner, py::handle name) {
  py::setattr(owner, name, py::int_(integer(attribute(owner, name)) + 1));
}

// Most storages are one stream's alone, and need no ordering.
py::object address_of(py::handle queue, bool is_stream, py::handle array, bool is_written) {
  const py::object storage = attribute(array, NAME(storage));
  const bool is_alone =
      is_stream && attribute(storage, NAME(stream)).is(queue) && attribute(storage, NAME(var)).is_none() &&
      !(is_written && (is_true(attribute(storage, NAME(readers))) || is_true(attribute(storage, NAME(on_overwrite)))));
  if (!is_alone) {
    call_python(attribute(queue, is_written ? NAME(before_write) : NAME(before_read)), storage);
  } else if (is_written) {
    count_up(storage, NAME(version));
  }
  return attribute(array, NAME(pointer));
}

template <bool kIsWritten>
PyObject* reach(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return guarded([&] {
    if (count != 2) throw py::type_error("expected a queue and an array");
    const bool is_stream = attribute(arguments[0], NAME(outside)).is(py::handle(arguments[0]));
    return address_of(arguments[0], is_stream, arguments[1], kIsWritten).release().ptr();
  });
}

// A kernel's parameters, as C lays them out. The first two words are its mark.
struct Parameters {
  uint64_t words[4096 / sizeof(uint64_t)];  // CUDA's limit.
  size_t size = 16;

  Parameters() { words[0] = words[1] = 0; }

  void add(const void* bytes, size_t count, size_t alignment) {
    size = (size + alignment - 1) & -alignment;
    if (size + count > sizeof words) throw py::value_error("a kernel got more than 4096 bytes of parameters");
    std::memcpy(reinterpret_cast<char*>(words) + size, bytes, count);
    size += count;
  }

  template <typename Number>
  void add(Number number) {
    add(&number, sizeof number, sizeof number);
  }

  void add(py::handle queue, bool is_stream, char code, py::handle value) {
    switch (code) {
      case 'r':
      case 'w':
        if (value.is_none()) return add(uint64_t{0});
        return add(integer(PyLong_CheckExact(value.ptr()) ? value : address_of(queue, is_stream, value, code == 'w')));
      case 'i':
        if (!std::in_range<int32_t>(integer(value))) throw py::value_error("a kernel's size does not fit 32 bits");
        return add(static_cast<int32_t>(integer(value)));
      case 'q':
        return add(integer(value));
      case 'Q':
        return add(value.cast<uint64_t>());
      case 'd':
        return add(value.cast<double>());
      default:
        const auto bytes = value.cast<std::string_view>();
        return add(bytes.data(), bytes.size(), 8);
    }
  }
};

PyObject* launch(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return guarded([&] {
    if (count < 4) throw py::type_error("expected a kernel, a queue, an op and a grid");
    const py::handle kernel = arguments[0], queue = arguments[1];
    const py::tuple grid = py::reinterpret_borrow<py::object>(arguments[3]);
    const unsigned columns = integer(grid[0]), rows = integer(grid[1]);
    if (!columns) Py_RETURN_NONE;
    const py::object gpu = attribute(queue, NAME(gpu));
    const py::object by_gpu = attribute(kernel, NAME(loaded));
    const py::tuple loaded = checked(parked_at_exit([&] { return PyObject_GetItem(by_gpu.ptr(), gpu.ptr()); }));
    const auto codes = loaded[4].cast<std::string_view>();
    if (codes.size() != static_cast<size_t>(count - 4))
      throw py::type_error("a kernel got the wrong number of arguments");

    const bool is_stream = attribute(queue, NAME(outside)).is(queue);
    Parameters parameters;
    for (size_t i = 0; i < codes.size(); ++i) parameters.add(queue, is_stream, codes[i], arguments[4 + i]);

    // Only now, since reaching for an array may have launched something.
    const py::object lane = attribute(queue, NAME(lane));
    const uint64_t sequence =
        is_stream ? next_in_stream(attribute(queue, NAME(node))) : integer(attribute(queue, NAME(launched))) + 1;
    const LaunchConfig config{{columns, rows, 1},
                              {static_cast<unsigned>(integer(loaded[2])), 1, 1},
                              static_cast<unsigned>(integer(loaded[3])),
                              static_cast<uint64_t>(integer(attribute(lane, NAME(handle)))),
                              kEarly,
                              !is_stream && is_true(attribute(gpu, NAME(launches_early)))};
    const auto entry_point = reinterpret_cast<LaunchKernel>(integer(loaded[0]));
    const auto function = reinterpret_cast<void*>(integer(loaded[1]));
    std::optional<journal::Wait> wait;
    if (is_true(attribute(queue, NAME(marks_kernels)))) {
      static const journal::Kind kind = journal::intern_kind("driver");
      const journal::Site site = label(arguments[2]);
      parameters.words[0] = integer(attribute(lane, NAME(marker)));
      parameters.words[1] = uint64_t{site} << 32 | sequence;
      wait.emplace(this_thread(), journal::WaitSpec{kind, "kernel launch", site, journal::kUnprovable},
                   edges_to_busy_streams());
    }
    // CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE and CU_LAUNCH_PARAM_END.
    void* extra[] = {reinterpret_cast<void*>(1), parameters.words, reinterpret_cast<void*>(2), &parameters.size,
                     nullptr};
    int status;
    {
      const WithoutGil released;
      status = entry_point(&config, function, nullptr, extra);
    }
    wait.reset();
    if (status) call_python(attribute(gpu, NAME(fail_to_launch)), py::int_(status));
    count_up(queue, NAME(launched));
    Py_RETURN_NONE;
  });
}

#undef NAME

}  // namespace

// Each becomes a method of the class that it is put in.
void bind_launch(py::module_& module) {
  static PyMethodDef functions[] = {{"launch_kernel", as_method(launch), METH_FASTCALL},
                                    {"read_array", as_method(reach<false>), METH_FASTCALL},
                                    {"write_array", as_method(reach<true>), METH_FASTCALL}};
  for (PyMethodDef& each : functions) {
    module.attr(each.ml_name) = checked(PyInstanceMethod_New(checked(PyCFunction_New(&each, nullptr)).ptr()));
  }
}

}  // namespace hangsafe::bindings

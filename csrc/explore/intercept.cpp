#include "explore/intercept.h"

#include <array>

namespace hangsafe::explore {
namespace {

// A C function carries no data, so each intercepted one gets a slot, and entry points that know its number.
struct Slot {
  PyMethodDef* entry;
  PyMethodDef real;
  Hook hook;
};

constexpr size_t kSlots = 64;
auto& slots = *new std::array<Slot, kSlots>;
size_t used_slots = 0;

// Consumes `args` and `keywords`.
[[gnu::noinline]] PyObject* enter(size_t slot, PyObject* self, PyTypeObject* owner, PyObject* args,
                                  PyObject* keywords) {
  PyObject* real = args ? PyCMethod_New(&slots[slot].real, self, nullptr, owner) : nullptr;
  const auto run_hook = [&] { return slots[slot].hook({real, self, args, keywords}); };
  PyObject* result = real ? bindings::parked_at_exit([&] { return bindings::guarded(run_hook); }) : nullptr;
  Py_XDECREF(real);
  Py_XDECREF(args);
  Py_XDECREF(keywords);
  return result;
}

[[gnu::noinline]] PyObject* enter_fast(size_t slot, PyObject* self, PyTypeObject* owner, PyObject* const* values,
                                       Py_ssize_t count, PyObject* names) {
  PyObject* args = PyTuple_New(count);
  for (Py_ssize_t i = 0; args && i < count; ++i) PyTuple_SET_ITEM(args, i, Py_NewRef(values[i]));
  PyObject* keywords = names ? PyDict_New() : nullptr;
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(names); ++i) {
    PyDict_SetItem(keywords, PyTuple_GET_ITEM(names, i), values[count + i]);
  }
  return enter(slot, self, owner, args, keywords);
}

template <size_t slot>
PyCFunction entry_point(int flags) {
  using bindings::as_method;
  using Object = PyObject*;
  switch (flags) {
    case METH_NOARGS:
    case METH_O:
      return [](Object self, Object value) { return enter_fast(slot, self, nullptr, &value, !!value, nullptr); };
    case METH_VARARGS:
      return [](Object self, Object args) { return enter(slot, self, nullptr, Py_NewRef(args), nullptr); };
    case METH_VARARGS | METH_KEYWORDS:
      return as_method(+[](Object self, Object args, Object keywords) {
        return enter(slot, self, nullptr, Py_NewRef(args), Py_XNewRef(keywords));
      });
    case METH_FASTCALL:
      return as_method(+[](Object self, const Object* values, Py_ssize_t count) {
        return enter_fast(slot, self, nullptr, values, count, nullptr);
      });
    case METH_FASTCALL | METH_KEYWORDS:
      return as_method(+[](Object self, const Object* values, Py_ssize_t count, Object names) {
        return enter_fast(slot, self, nullptr, values, count, names);
      });
    case METH_METHOD | METH_FASTCALL | METH_KEYWORDS:
      return as_method(+[](Object self, PyTypeObject* owner, const Object* values, size_t count, Object names) {
        return enter_fast(slot, self, owner, values, PyVectorcall_NARGS(count), names);
      });
  }
  throw std::runtime_error("unknown calling convention");
}

template <size_t... each>
PyCFunction entry_point_of(size_t slot, int flags, std::index_sequence<each...>) {
  return std::array{&entry_point<each>...}.at(slot)(flags);
}

PyMethodDef* entry_of(PyObject* builtin) {
  if (PyCFunction_Check(builtin)) return reinterpret_cast<PyCFunctionObject*>(builtin)->m_ml;
  if (Py_IS_TYPE(builtin, &PyMethodDescr_Type)) return reinterpret_cast<PyMethodDescrObject*>(builtin)->d_method;
  throw py::type_error("not a built-in function or method");
}

}  // namespace

void intercept(py::handle builtin, Hook hook) {
  PyMethodDef* entry = entry_of(builtin.ptr());
  for (size_t slot = 0; slot < used_slots; ++slot) {
    if (slots[slot].entry == entry) return;  // Its module has been imported again.
  }
  const int flags = entry->ml_flags & ~(METH_CLASS | METH_COEXIST);
  const PyCFunction ours = entry_point_of(used_slots, flags, std::make_index_sequence<kSlots>());
  slots[used_slots++] = {entry, {entry->ml_name, entry->ml_meth, flags, entry->ml_doc}, std::move(hook)};
  entry->ml_meth = ours;
}

}  // namespace hangsafe::explore

#include "explore/hashes.h"

#include <unordered_map>

#include "explore/points.h"

namespace hangsafe::explore {
namespace {

hashfunc by_address = nullptr;
PyMemAllocatorEx allocator;
auto& hashes = *new std::unordered_map<const void*, Py_hash_t>;  // By the block that holds the object.
auto& counts = *new std::unordered_map<std::string, Py_hash_t>;  // By the name of the class.

// As the interpreter lays an object out: after the collector's links, and a managed dict and weak list.
const void* block_of(PyObject* object) {
  constexpr unsigned long kManagedWeakrefOrDict = PY_VERSION_HEX >= 0x030B0000 ? 3 << 3 : 0;
  const unsigned long flags = Py_TYPE(object)->tp_flags;
  const int words = (flags & Py_TPFLAGS_HAVE_GC ? 2 : 0) + (flags & kManagedWeakrefOrDict ? 2 : 0);
  return reinterpret_cast<void**>(object) - words;
}

// Unlike any address's and any other class's, since a class that overloads == relies on that.
Py_hash_t next_hash(const std::string& name) {
  const Py_hash_t first = (std::hash<std::string>()(name) >> 36 | 1 << 28) << 31;
  return first + ++counts[name];
}

Py_hash_t by_order(PyObject* object) {
  if (!PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE)) return by_address(object);
  if (const auto known = hashes.find(block_of(object)); known != hashes.end()) return known->second;
  // Imports and the agent take no numbers, since they are not part of every run.
  const bool is_programs = is_under_control() && !is_importing() && owner_of_caller() != Owner::hangsafe;
  return hashes[block_of(object)] = is_programs ? next_hash(Py_TYPE(object)->tp_name) : by_address(object);
}

void forget_and_free(void* context, void* block) {
  hashes.erase(block);
  allocator.free(context, block);
}

}  // namespace

void hash_by_order() {
  PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &allocator);
  PyMemAllocatorEx ours = allocator;
  ours.free = forget_and_free;
  PyMem_SetAllocator(PYMEM_DOMAIN_OBJ, &ours);
  // A new class takes its slot from this descriptor.
  const py::object descriptor = py::handle(reinterpret_cast<PyObject*>(&PyBaseObject_Type)).attr("__hash__");
  void*& wrapped = reinterpret_cast<PyWrapperDescrObject*>(descriptor.ptr())->d_wrapped;
  by_address = reinterpret_cast<hashfunc>(std::exchange(wrapped, reinterpret_cast<void*>(by_order)));
}

}  // namespace hangsafe::explore

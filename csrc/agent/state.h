// Digests of the state that a loop can get at, to tell whether its turns change anything.
//
// Contract: it needs the GIL, runs none of the program's code and visits at most kMostObjects. Equal state gives an
// equal digest wherever it is in memory, as far as that can be told; in doubt it differs, which can only soften a
// verdict.
#pragma once

#include "bindings/python.h"

namespace hangsafe::agent {

namespace py = pybind11;

// Of a number or a string, of a container's length or a file's, and 0 for anything else.
uint64_t digest_of_value(PyObject* value);

// A digest for each of `roots`, or None if there is too much state or some that cannot be read. Only attributes with
// these `names` are followed, and nothing that is among `ignored` or of a type that is. The objects whose ids are keys
// of `wanted` become its values.
py::object digest_state(const py::list& roots, const py::list& names, const py::list& ignored, const py::dict& wanted);

}  // namespace hangsafe::agent

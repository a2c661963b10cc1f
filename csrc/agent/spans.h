// What a thread or an asyncio task is doing for a while: a piece of work, or waiting for some as a server does.
//
// Contract: everything needs the GIL. Beginning and ending take constant time. Only the first kMostShown that are open
// take a record, so that a crowd of requests cannot fill the journal. The header says when the oldest work began.
#pragma once

#include "bindings/recording.h"

namespace hangsafe::agent {

namespace py = pybind11;

// Adds `Span`, which hangsafe/_record/agent/spans.py describes, `current_span` and `request_name`. It is a plain
// CPython type, since in Python or through pybind11 it would add a tenth to a short request.
void bind_spans(py::module_& module);

// A new Span for a request that the running task is to serve. It is the current one for the rest of that task.
py::object enter_request(PyObject* method, PyObject* path);
void end_request(py::handle span);

}  // namespace hangsafe::agent

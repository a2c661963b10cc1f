// An ASGI application whose HTTP requests are spans. One that never has to wait runs no Python code of the agent's.
#pragma once

#include "agent/spans.h"

namespace hangsafe::agent {

// `on_waiting(span, send)` is called in a request's task, when that first awaits something that is not ready.
py::object asgi_in_spans(py::object app, py::object on_waiting);

}  // namespace hangsafe::agent

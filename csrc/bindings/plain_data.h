// Journals, graphs and findings as the dicts that _native.pyi describes.
#pragma once

#include "bindings/python.h"
#include "graph/judge.h"

namespace hangsafe::bindings {

py::dict status_to_python(const journal::Image& image);
py::list stacks_to_python(std::string_view stacks, const journal::Image& image);
py::dict finding_to_python(const graph::Finding& finding);
std::vector<graph::Node> nodes_from_python(const py::sequence& nodes);

}  // namespace hangsafe::bindings

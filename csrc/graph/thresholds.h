#pragma once

namespace hangsafe::thresholds {

#define THRESHOLD(name, value) inline constexpr double name = value;
#include "graph/thresholds.inc"
#undef THRESHOLD

}  // namespace hangsafe::thresholds

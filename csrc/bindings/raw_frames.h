// The interpreter's own frames. The public API makes an object for each, which costs more than a GPU launch may.
#pragma once

#include "bindings/python.h"

#if PY_VERSION_HEX < 0x030b0000
#include <frameobject.h>
#else
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define Py_BUILD_CORE
#undef _PyGC_FINALIZED
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#pragma GCC diagnostic pop
#endif

namespace hangsafe::bindings {

struct Position {
  PyCodeObject* code = nullptr;  // Null for a frame that has not started, or that is the interpreter's own.
  int offset = 0;

  int line() const { return PyCode_Addr2Line(code, offset); }
};

#if PY_VERSION_HEX < 0x030b0000
using Frame = PyFrameObject;

inline Frame* innermost(PyThreadState* state) {
  return state->frame;
}

inline Frame* caller(Frame* frame) {
  return frame->f_back;
}

inline Position position_of(Frame* frame) {
  return {frame->f_code, frame->f_lasti * 2};
}
#else
using Frame = _PyInterpreterFrame;

inline Frame* innermost(PyThreadState* state) {
#if PY_VERSION_HEX < 0x030d0000
  return state->cframe->current_frame;
#else
  return state->current_frame;
#endif
}

inline Frame* caller(Frame* frame) {
  return frame->previous;
}

inline Position position_of(Frame* frame) {
  if (_PyFrame_IsIncomplete(frame)) return {};
#if PY_VERSION_HEX < 0x030d0000
  PyCodeObject* code = frame->f_code;
#else
  PyCodeObject* code = _PyFrame_GetCode(frame);
#endif
  return {code, _PyInterpreterFrame_LASTI(frame) * 2};
}
#endif

}  // namespace hangsafe::bindings

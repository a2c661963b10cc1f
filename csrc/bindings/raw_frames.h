// The interpreter's own frames. The public API makes an object for each, which costs more than a GPU launch may.
#pragma once

#include "bindings/python.h"

#if defined(HANGSAFE_UNKNOWN_PYTHON) || PY_VERSION_HEX < 0x030b0000
#include <frameobject.h>
#else
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define Py_BUILD_CORE
#undef _PyGC_FINALIZED
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe_structs.h>
#endif
#undef Py_BUILD_CORE
#pragma GCC diagnostic pop
#endif

namespace hangsafe::bindings {

struct Position {
  PyCodeObject* code = nullptr;  // Null for a frame that has not started, or that is the interpreter's own.
  int offset = 0;

  int line() const { return PyCode_Addr2Line(code, offset); }
};

#ifdef HANGSAFE_UNKNOWN_PYTHON
// Only the public API, which needs the GIL. A running frame keeps its object and its code alive.
using Frame = PyFrameObject;

inline Frame* innermost(PyThreadState* state) {
  return state == PyThreadState_GetUnchecked() ? PyEval_GetFrame() : nullptr;
}

inline Frame* caller(Frame* frame) {
  Frame* back = PyFrame_GetBack(frame);
  Py_XDECREF(back);
  return back;
}

inline Position position_of(Frame* frame) {
  PyCodeObject* code = PyFrame_GetCode(frame);
  Py_DECREF(code);
  return {code, PyFrame_GetLasti(frame)};
}
#elif PY_VERSION_HEX < 0x030b0000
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

#if PY_VERSION_HEX < 0x030e0000
inline Position position_of(Frame* frame) {
  if (_PyFrame_IsIncomplete(frame)) return {};
#if PY_VERSION_HEX < 0x030d0000
  PyCodeObject* code = frame->f_code;
#else
  PyCodeObject* code = _PyFrame_GetCode(frame);
#endif
  return {code, _PyInterpreterFrame_LASTI(frame) * 2};
}
#else
// A frame's references carry a tag in their lowest two bits. Both are set in an integer that is no object.
inline PyObject* object_in(_PyStackRef slot) {
  return (slot.bits & 3) == 3 ? nullptr : reinterpret_cast<PyObject*>(slot.bits & ~uintptr_t{3});
}

// CPython's own accessors are in a header that is not for C++.
inline Position position_of(Frame* frame) {
  if (frame->owner >= FRAME_OWNED_BY_INTERPRETER) return {};
  auto* code = reinterpret_cast<PyCodeObject*>(object_in(frame->f_executable));
  if (!code || !PyCode_Check(code)) return {};
  const int offset = reinterpret_cast<const char*>(frame->instr_ptr) - code->co_code_adaptive;
  if (frame->owner != FRAME_OWNED_BY_GENERATOR && offset < code->_co_firsttraceable * 2) return {};
  return {code, offset};
}
#endif
#endif

inline PyObject* object_in(PyObject* slot) {
  return slot;
}

}  // namespace hangsafe::bindings

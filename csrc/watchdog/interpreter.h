// What the watchdog thread may ask of the job's interpreter.
//
// Contract: no call takes the GIL or any other lock, or can fault, whatever the interpreter is doing. Only the
// watchdog thread calls, and it may do so after the interpreter has been finalised.
#pragma once

#include <cstdint>
#include <string>

namespace hangsafe::watchdog {

struct GilState {
  bool locked = false;
  uint64_t switches = 0;  // Changes when another thread takes it.
  uint64_t knocks = 0;    // Changes every few milliseconds while any thread is waiting for it.
};

class Interpreter {
 public:
  virtual ~Interpreter() = default;

  virtual GilState gil() const = 0;
  virtual int gil_holder() const = 0;  // Its OS id, or 0.
  virtual bool is_in_gil(uint64_t address) const = 0;

  // Every thread's Python frames, as layout.h describes them. Those of a running thread may be cut short.
  virtual std::string stacks() const = 0;
};

}  // namespace hangsafe::watchdog

// What the recorder needs from the library that it is built into: the Python module, or the standalone library.
#pragma once

#include <string>

#include "journal/journal.h"

namespace hangsafe::recorder {

// A line of the user's code. In a program without Python, `file` holds native frames for the watcher to look up.
struct Place {
  std::string file;
  std::string function;
  uint32_t line = 0;
};

namespace host {

// The process's journal, or null while it is not watched.
journal::Journal* journal();

// Called once, when the recorder starts.
void on_start();

// Where the calling thread is, or null. The same place gives the same pointer, for good. It needs no GIL.
const Place* place();

}  // namespace host

// For hangsafe's own code in the same process. These do nothing unless the recorder is in front of the driver.

// The stream is hangsafe's back end's, which records it itself.
void leave_stream(uintptr_t handle);

// The NCCL calls that this thread makes from now on belong to this collective's node, until the next claim. 0 is none.
void claim_nccl_calls(journal::Id node);

// Whether NCCL has loaded the recorder.
bool records_nccl();

}  // namespace hangsafe::recorder

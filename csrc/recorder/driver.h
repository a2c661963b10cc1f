// The driver calls that the recorder makes for itself. They go to the real driver.
#pragma once

#include <cstddef>
#include <string>

#include "recorder/calls.h"

namespace hangsafe::recorder {

inline constexpr Word kLegacyStream = 1, kPerThreadStream = 2;
inline constexpr int kNotReady = 600;

struct Driver {
  // Returns whether it has all that is needed.
  bool load(void* library);

  Word context() const;
  uint64_t id_of(Word context) const;  // 0 if it is gone. A reset device has the same context with a new id.
  bool is_capturing(Word stream) const;
  uint64_t capture_of(Word stream) const;  // 0 if it is in none.

  // Lets the current context write to this memory. Returns its address on the GPU, or 0.
  Word share(void* memory, size_t bytes) const;

  // Demangled, and with no parameters. A wrong guess at which kind of handle it is only costs an entry in CUDA's log.
  std::string name_of(Word kernel, bool is_function) const;

  int (*get_context)(Word*);
  int (*set_context)(Word);
  int (*get_context_id)(Word, uint64_t*);
  int (*get_device)(int*);
  int (*get_device_state)(int, unsigned*, int*);
  int (*register_memory)(void*, size_t, unsigned);
  int (*get_device_pointer)(Word*, void*, unsigned);
  int (*exchange_capture_mode)(int*);
  int (*get_capture_status)(Word, int*);
  int (*get_capture_info)(Word, int*, uint64_t*, void*, void*, void*);
  int (*write_value)(Word, Word, uint32_t, unsigned);
  int (*query_stream)(Word);
  int (*get_kernel_name)(const char**, Word);  // These two are null before CUDA 12.3.
  int (*get_function_name)(const char**, Word);
};

}  // namespace hangsafe::recorder

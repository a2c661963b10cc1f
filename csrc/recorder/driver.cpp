#include "recorder/driver.h"

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdlib>

namespace hangsafe::recorder {
namespace {

constexpr size_t kLongestName = 108;  // With an ellipsis, it fits a node's detail.

// "void ns::add<float>(float*, int)" becomes "ns::add<float>".
std::string without_signature(std::string name) {
  int depth = 0;
  for (size_t i = name.size(); name.ends_with(')') && i-- > 0;) {
    depth += (name[i] == ')') - (name[i] == '(');
    if (depth > 0) continue;
    name.resize(i);
    break;
  }
  return name.starts_with("void ") ? name.substr(5) : name;
}

// Template arguments tell kernels apart, but their namespaces would fill the room that a name has.
std::string without_inner_namespaces(const std::string& name) {
  std::string text;
  for (size_t i = 0; i < name.size(); ++i) {
    if (name.compare(i, 23, "(anonymous namespace)::") == 0) {
      i += 22;
    } else if (name.compare(i, 2, "::") == 0 && text.find('<') != text.npos) {
      while (std::isalnum(static_cast<unsigned char>(text.back())) || text.back() == '_') text.pop_back();
      ++i;
    } else {
      text += name[i];
    }
  }
  return text;
}

}  // namespace

bool Driver::load(void* library) {
  auto find = [&]<typename Pointer>(Pointer& function, const char* symbol) {
    function = reinterpret_cast<Pointer>(::dlsym(library, symbol));
    return function != nullptr;
  };
  find(get_kernel_name, "cuKernelGetName");
  find(get_function_name, "cuFuncGetName");
  return find(get_context, "cuCtxGetCurrent") && find(set_context, "cuCtxSetCurrent") &&
         find(get_context_id, "cuCtxGetId") && find(get_device, "cuCtxGetDevice") &&
         find(get_device_state, "cuDevicePrimaryCtxGetState") && find(register_memory, "cuMemHostRegister_v2") &&
         find(get_device_pointer, "cuMemHostGetDevicePointer_v2") &&
         find(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode") &&
         find(get_capture_status, "cuStreamIsCapturing") && find(get_capture_info, "cuStreamGetCaptureInfo_v2") &&
         find(write_value, "cuStreamWriteValue32_v2") && find(query_stream, "cuStreamQuery");
}

Word Driver::context() const {
  Word context = 0;
  return get_context(&context) == 0 ? context : 0;
}

uint64_t Driver::id_of(Word context) const {
  uint64_t id = 0;
  return get_context_id(context, &id) == 0 ? id + 1 : 0;
}

bool Driver::is_capturing(Word stream) const {
  int status = 0;
  return get_capture_status(stream, &status) != 0 || status != 0;
}

uint64_t Driver::capture_of(Word stream) const {
  int status = 0;
  uint64_t id = 0;
  if (stream == kLegacyStream || get_capture_info(stream, &status, &id, nullptr, nullptr, nullptr) != 0) return 0;
  return status ? id + 1 : 0;
}

Word Driver::share(void* memory, size_t bytes) const {
  constexpr unsigned kMapped = 2;
  int mode = 2;  // Relaxed, or this would break a capture that is under way.
  exchange_capture_mode(&mode);
  Word address = 0;
  const bool shared = register_memory(memory, bytes, kMapped) == 0 && get_device_pointer(&address, memory, 0) == 0;
  exchange_capture_mode(&mode);
  return shared ? address : 0;
}

std::string Driver::name_of(Word kernel, bool is_function) const {
  const char* name = nullptr;
  const auto first = is_function ? get_function_name : get_kernel_name;
  const auto second = is_function ? get_kernel_name : get_function_name;
  if (!first || !second || (first(&name, kernel) != 0 && second(&name, kernel) != 0) || !name) return "";
  std::string text = name;
  if (char* plain = text.starts_with("_Z") ? abi::__cxa_demangle(name, nullptr, nullptr, nullptr) : nullptr) {
    text = without_inner_namespaces(without_signature(plain));
    std::free(plain);
  }
  return text.size() > kLongestName ? text.substr(0, kLongestName) + "…" : text;
}

}  // namespace hangsafe::recorder

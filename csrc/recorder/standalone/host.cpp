// The recorder's host in a program that has no Python agent: it opens the journal, and takes native frames for lines.
#include "recorder/host.h"

#include <dlfcn.h>
#include <link.h>
#include <unwind.h>

#include <cinttypes>
#include <filesystem>
#include <map>
#include <mutex>
#include <unordered_map>

#include "journal/wait.h"

namespace hangsafe::recorder::host {
namespace {

constexpr size_t kMostFrames = 24;
constexpr size_t kMostPlaces = 1 << 14;
constexpr size_t kMostShapesPerDepth = 256;
constexpr uintptr_t kAddressBits = (uintptr_t{1} << 48) - 1;  // Arm may sign a saved address above these.

// Unwinding takes microseconds. A stack that has the same return addresses in the same slots is the same place.
struct Shape {
  std::vector<const uintptr_t*> slots;
  std::vector<uintptr_t> addresses;
  const uintptr_t* searched;
  const Place* place = nullptr;

  bool is_current() const {
    for (size_t i = 0; i < slots.size(); ++i) {
      if ((*slots[i] & kAddressBits) != addresses[i]) return false;
    }
    return true;
  }
};

struct Places {
  std::mutex mutex;  // Never held while the loader is called.
  std::unordered_map<const void*, std::vector<Shape>> by_depth;
  std::map<std::vector<uintptr_t>, Place> by_frames;
};

_Unwind_Reason_Code add_frame(_Unwind_Context* frame, void* data) {
  Shape& shape = *static_cast<Shape*>(data);
  const uintptr_t address = _Unwind_GetIP(frame);
  const auto* end = reinterpret_cast<const uintptr_t*>(_Unwind_GetCFA(frame));
  for (const uintptr_t* slot = end; address && slot > shape.searched;) {
    if ((*--slot & kAddressBits) != address) continue;
    shape.slots.push_back(slot);
    shape.addresses.push_back(address);
    break;
  }
  shape.searched = std::max(shape.searched, end);
  return shape.slots.size() < kMostFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
}

// One line for each frame outside the recorder: the address in the file, in hexadecimal, and the file.
std::string describe(const std::vector<uintptr_t>& addresses) {
  std::string text;
  for (uintptr_t address : addresses) {
    Dl_info symbol;
    link_map* library = nullptr;
    if (!::dladdr1(reinterpret_cast<void*>(address), &symbol, reinterpret_cast<void**>(&library), RTLD_DL_LINKMAP))
      break;
    std::error_code ignored;
    const std::string path = std::filesystem::canonical(*library->l_name ? library->l_name : "/proc/self/exe", ignored);
    if (path.find("/libhangsafe_") != path.npos) continue;
    char call[32];
    std::snprintf(call, sizeof call, "\n%" PRIxPTR " ", address - library->l_addr - 1);
    text += call + path;
  }
  return "<native>" + text;
}

}  // namespace

journal::Journal* journal() {
  static journal::Journal* const opened = [] {
    const char* directory = std::getenv("HANGSAFE_JOURNAL_DIR");
    return directory && *directory ? &journal::Journal::open(directory, true) : nullptr;
  }();
  return opened == journal::Journal::current() ? opened : nullptr;
}

void on_start() {
  std::atexit([] {
    if (journal::Journal* own = journal()) journal::store(own->header().exited, 1);
  });
}

__attribute__((noinline)) const Place* place() {
  static auto& places = *new Places;
  const auto* depth = static_cast<const uintptr_t*>(__builtin_frame_address(0));
  std::unique_lock lock(places.mutex);
  for (const Shape& known : places.by_depth[depth]) {
    if (known.is_current()) return known.place;
  }
  if (places.by_frames.size() >= kMostPlaces) return nullptr;
  if (places.by_depth.size() >= kMostPlaces) places.by_depth.clear();
  lock.unlock();

  Shape shape{.searched = depth};
  _Unwind_Backtrace(add_frame, &shape);
  lock.lock();
  if (!places.by_frames.contains(shape.addresses)) {
    lock.unlock();
    Place found{describe(shape.addresses)};
    lock.lock();
    places.by_frames.try_emplace(shape.addresses, std::move(found));
  }
  shape.place = &places.by_frames[shape.addresses];
  std::vector<Shape>& alike = places.by_depth[depth];
  if (alike.size() >= kMostShapesPerDepth) alike.clear();
  return alike.emplace_back(std::move(shape)).place;
}

}  // namespace hangsafe::recorder::host

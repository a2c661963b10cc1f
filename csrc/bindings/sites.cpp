// Finds the user's line and interns it. Ids belong to the process, so they survive a fork; each journal learns of a
// site when it is first used there.
#include <map>
#include <unordered_map>

#include "bindings/raw_frames.h"

namespace hangsafe::bindings {
namespace {

using journal::Site;

// Programs that generate code or names must not grow these tables for ever.
constexpr size_t kMostCodes = 1 << 15;
constexpr size_t kMostSites = 1 << 18;

struct Code {
  py::object alive;  // So that its address is not reused.
  Owner owner;
  bool starts_child;
  uint32_t file;
  uint32_t function;
  std::unordered_map<uint64_t, Site> sites;  // By name and instruction.
};

struct Text {
  py::str text;
  const journal::Journal* journal = nullptr;
  uint32_t offset = 0;
};

struct Place {
  journal::SiteEntry entry;  // With indices into the texts, not offsets.
  const journal::Journal* journal = nullptr;
};

std::string directory_of(const char* module) {
  const py::object file = py::getattr(py::module_::import(module), "__file__", py::none());
  if (file.is_none()) return "<none>";
  const std::string path = to_utf8(file);
  return path.substr(0, path.rfind('/') + 1);
}

// Making a Python object can start the garbage collector, and so any Python code, which may come back here. Nothing
// below keeps a reference into a table across such a call.
class SiteTable {
 public:
  SiteTable() {
    intern_text(py::str(""));
    const uint32_t unknown = intern_text(py::str("<unknown>"));
    places_.assign(2, Place{{0, 0, unknown, unknown}});
  }

  uint32_t intern_text(const py::str& text) {
    if (PyObject* known = PyDict_GetItem(text_ids_.ptr(), text.ptr())) return PyLong_AsLong(known);
    if (texts_.size() >= kMostSites) return 0;
    texts_.push_back({text});
    const auto id = static_cast<uint32_t>(texts_.size() - 1);
    text_ids_[text] = id;
    return id;
  }

  Site current(uint32_t name) {
    const Position position = user_position();
    if (!position.code) return intern_place({0, name, places_[kUnknown].entry.file, places_[kUnknown].entry.function});
    Code& code = code_of(position.code);
    Site& site = code.sites[uint64_t{name} << 32 | static_cast<uint32_t>(position.offset)];
    if (!site)
      site = intern_place({static_cast<uint32_t>(std::max(position.line(), 0)), name, code.file, code.function});
    return site;
  }

  Site intern(const py::str& file, uint32_t line, const py::str& function) {
    return intern_place({line, 0, intern_text(file), intern_text(function)});
  }

  void publish(Site site, journal::Journal& journal) {
    Place& place = at(site);
    if (place.journal == &journal) return;
    place.journal = &journal;
    const journal::SiteEntry entry = place.entry;
    auto offset = [&](uint32_t id) {
      if (texts_[id].journal != &journal) {
        const uint32_t added = journal.add_string(to_utf8(py::str(texts_[id].text)));
        texts_[id].journal = &journal;
        texts_[id].offset = added;
      }
      return texts_[id].offset;
    };
    journal.add_site(site, {entry.line, offset(entry.name), offset(entry.file), offset(entry.function)});
  }

  Place& at(Site site) {
    if (site == 0 || site >= places_.size()) throw py::value_error(std::to_string(site) + " is not a label");
    return places_[site];
  }

  py::str text(uint32_t id) const { return texts_[id].text; }

 private:
  static constexpr Site kUnknown = 1;

  Site intern_place(const journal::SiteEntry& entry) {
    const std::tuple key(entry.line, entry.name, entry.file, entry.function);
    if (const auto known = place_ids_.find(key); known != place_ids_.end()) return known->second;
    if (places_.size() >= kMostSites) return kUnknown;
    places_.push_back({entry});
    return place_ids_[key] = static_cast<Site>(places_.size() - 1);
  }

  Code& code_of(PyCodeObject* raw) {
    auto& slot = recent_[(reinterpret_cast<uintptr_t>(raw) >> 4) % recent_.size()];
    if (slot.first != raw) {
      const auto known = codes_.find(raw);
      slot = {raw, known == codes_.end() ? &add_code(raw) : &known->second};
    }
    return *slot.second;
  }

  Code& add_code(PyCodeObject* raw) {
    if (codes_.size() >= kMostCodes) {
      recent_ = {};
      std::exchange(codes_, {});
    }
    const auto object = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(raw));
    const auto file = py::reinterpret_borrow<py::str>(raw->co_filename);
    const auto function = py::reinterpret_borrow<py::str>(raw->co_name);
    const std::string path = to_utf8(file);
    // Proxies and dataclasses make their methods with exec.
    const Owner owner = path == "<string>" ? Owner::standard_library : owner_of(path);
    Code code{object, owner, starts_child(path, to_utf8(function)), intern_text(file), intern_text(function), {}};
    return codes_.try_emplace(raw, std::move(code)).first->second;
  }

  Position user_position() {
    Position best;
    Owner best_owner = Owner::hangsafe;
    for (Frame* frame = innermost(PyThreadState_Get()); frame; frame = caller(frame)) {
      const Position position = position_of(frame);
      if (!position.code) continue;
      const Code& code = code_of(position.code);
      if (code.owner == Owner::user) return position;
      if (!best.code || code.owner > best_owner) {
        best = position;
        best_owner = code.owner;
      }
      if (code.starts_child) break;
    }
    return best;
  }

  std::unordered_map<PyCodeObject*, Code> codes_;
  std::array<std::pair<PyCodeObject*, Code*>, 512> recent_{};  // In front of `codes_`.
  py::dict text_ids_;
  std::vector<Text> texts_;
  std::map<std::tuple<uint32_t, uint32_t, uint32_t, uint32_t>, Site> place_ids_;
  std::vector<Place> places_;
};

SiteTable* site_table = nullptr;  // Never freed, as it holds Python objects.
const std::string *own_directory, *standard_directory;

PyObject* make_label(PyObject*, PyObject* name) {
  return guarded([&] { return PyLong_FromUnsignedLong(label(name)); });
}

}  // namespace

Owner owner_of(const std::string& file) {
  if (file.starts_with(*own_directory)) return Owner::hangsafe;
  // torch.compile writes its code to XY/cXY….py, named by a hash of 51 letters, wherever its cache is.
  const size_t name = file.rfind('/') + 1;
  if (file.size() - name == 55 && name >= 3 && file.compare(name - 3, 2, file, name + 1, 2) == 0) return Owner::package;
  for (const char* part : {"/site-packages/", "/dist-packages/", "<eval_with_key>"}) {
    if (file.find(part) != file.npos) return Owner::package;
  }
  return file.starts_with(*standard_directory) || file.starts_with("<frozen ") ? Owner::standard_library : Owner::user;
}

bool starts_child(const std::string& file, const std::string& function) {
  return function == "_bootstrap" &&
         (file.ends_with("/multiprocessing/process.py") || file.ends_with("/multiprocess/process.py"));
}

Site published(Site site) {
  if (site) site_table->publish(site, the_journal());
  return site;
}

Site here() {
  return published(site_table->current(0));
}

Site label(PyObject* name) {
  if (!PyUnicode_Check(name)) throw py::type_error("a label's name must be a str");
  return published(site_table->current(site_table->intern_text(py::reinterpret_borrow<py::str>(name))));
}

void bind_sites(py::module_& module) {
  own_directory = new std::string(directory_of("hangsafe"));
  standard_directory = new std::string(directory_of("os"));
  site_table = new SiteTable;
  module.def("user_site", [] {
    const journal::SiteEntry entry = site_table->at(site_table->current(0)).entry;
    return py::make_tuple(site_table->text(entry.file), entry.line, site_table->text(entry.function));
  });
  module.def(
      "site",
      [](const py::str& file, uint32_t line, const py::str& function) {
        return published(site_table->intern(file, line, function));
      },
      py::arg("file"), py::arg("line"), py::arg("function"));
  static PyMethodDef functions[] = {{"label", make_label, METH_O}, {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw py::error_already_set();
  module.def(
      "describe_label",
      [](Site label) {
        const journal::SiteEntry entry = site_table->at(label).entry;
        return py::make_tuple(site_table->text(entry.name), site_table->text(entry.file), entry.line);
      },
      py::arg("label"));
}

}  // namespace hangsafe::bindings

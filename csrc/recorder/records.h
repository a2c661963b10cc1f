// The recorder's nodes in the journal. Each tick says which there should be, and the rest are closed.
#pragma once

#include "recorder/state.h"

namespace hangsafe::recorder {

struct NodeSpec {
  const char* kind;
  std::string_view name;
  std::string detail{};
  Label* label = nullptr;
  std::vector<journal::Edge> edges{};
  uint16_t flags = journal::kUnprovable;
  uint32_t index = 0;
};

class Records {
 public:
  explicit Records(journal::Journal& journal) : journal_(journal) {}

  // A node that has no id of its own is known by what it belongs to, and by its place among that one's nodes.
  journal::Id id_for(uint64_t owner, uint64_t part);

  // Returns null once the recorder has its share of the journal. A full one would cost the process all proofs.
  journal::Entry* show(journal::Id id, const NodeSpec& spec);
  void close_the_rest();

  // Enters its text in the journal, within the recorder's share of that too.
  journal::Site site_of(Label* label);

 private:
  struct Shown {
    journal::Entry entry;
    bool is_wanted = true;
  };

  uint32_t offset_of(const std::string& text);

  journal::Journal& journal_;
  std::unordered_map<journal::Id, Shown> shown_;
  std::map<std::pair<uint64_t, uint64_t>, journal::Id> ids_;
  std::unordered_map<std::string, uint32_t> offsets_;
  size_t text_bytes_ = 0;
};

}  // namespace hangsafe::recorder

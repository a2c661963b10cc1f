#include "recorder/records.h"

namespace hangsafe::recorder {

journal::Id Records::id_for(uint64_t owner, uint64_t part) {
  journal::Id& id = ids_[{owner, part}];
  return id ? id : id = journal_.new_id(false);
}

journal::Entry* Records::show(journal::Id id, const NodeSpec& spec) {
  if (!shown_.contains(id) && shown_.size() >= journal_.sizes().nodes / 3) return nullptr;
  auto [found, is_new] = shown_.try_emplace(id);
  found->second.is_wanted = true;
  journal::Entry& entry = found->second.entry;
  if (is_new) {
    entry.open(journal_);
    entry.body.id = id;
    entry.body.kind = journal::intern_kind(spec.kind);
    entry.body.since_ns = journal::now_ns();
  }
  const journal::Body before = entry.body;
  entry.body.site = site_of(spec.label);
  entry.body.flags = spec.flags;
  entry.body.index = spec.index;
  journal::set_text(entry.body.name, spec.name);
  journal::set_text(entry.body.detail, spec.detail);
  entry.set_edges(spec.edges);
  // A proof needs a record that stays as it is.
  if (is_new || std::memcmp(&before, &entry.body, sizeof before) != 0) entry.publish();
  return &entry;
}

void Records::close_the_rest() {
  for (auto each = shown_.begin(); each != shown_.end();) {
    each = std::exchange(each->second.is_wanted, false) ? std::next(each) : shown_.erase(each);
  }
  std::erase_if(ids_, [&](const auto& item) { return !shown_.contains(item.second); });
}

uint32_t Records::offset_of(const std::string& text) {
  auto [found, is_new] = offsets_.try_emplace(text);
  if (is_new) {
    found->second = journal_.add_string(text);
    text_bytes_ += text.size() + 2 * sizeof(journal::TextEntry);
  }
  return found->second;
}

journal::Site Records::site_of(Label* label) {
  static const Place nowhere{"<unknown>", "<unknown>"};
  if (!label) return 0;
  if (!label->published && text_bytes_ < journal_.sizes().text_bytes / 2) {
    const Place& place = label->place ? *label->place : nowhere;
    journal_.add_site(label->site, {place.line, offset_of(""), offset_of(place.file), offset_of(place.function)});
    text_bytes_ += sizeof(journal::TextEntry) + sizeof(journal::SiteEntry);
    label->published = true;
  }
  return label->site;
}

}  // namespace hangsafe::recorder

#include "explore/record.h"

#include <cstdio>
#include <fstream>
#include <iterator>

#include "explore/outside.h"

namespace hangsafe::explore {
namespace {

std::string json(const std::string& text) {
  std::string out = "\"";
  for (const unsigned char each : text) {
    char escape[8];
    std::snprintf(escape, sizeof escape, each < ' ' || each == '"' || each == '\\' ? "\\u%04x" : "%c", each);
    out += escape;
  }
  return out + '"';
}

template <typename Items, typename Format>
std::string json_list(const Items& items, Format format) {
  std::string out;
  for (const auto& item : items) out += (out.empty() ? "" : ",") + format(item);
  return "[" + out + "]";
}

std::string json_object(std::initializer_list<std::pair<const char*, std::string>> members) {
  std::string out = json_list(members, [](const auto& member) { return json(member.first) + ":" + member.second; });
  out.front() = '{';
  out.back() = '}';
  return out;
}

std::string json_outsiders(unsigned bits) {
  std::vector<std::string> names;
  for (size_t bit = 0; bit < std::size(kOutsiderNames); ++bit) {
    if (bits >> bit & 1) names.push_back(kOutsiderNames[bit]);
  }
  return json_list(names, json);
}

}  // namespace

void Record::count_point(Sort sort, Site site, uint32_t visit, bool has_company) {
  for (Points& each : std::span(points, has_company ? 2 : 1)) {
    if (site >= each.seen.size()) each.seen.resize(2 * site + 1);
    each.counts[kEven][sort] += 1;
    each.counts[kFirstVisits][sort] += 1.0 / visit;
    each.counts[kBySite][sort] += !each.seen[site];
    each.seen[site] = true;
  }
}

void Record::write(const std::string& path, const char* end, unsigned could_wake) const {
  const auto whole = [](double number) { return std::to_string(static_cast<int64_t>(number)); };
  const auto place = [&](Place index) -> std::string {
    const Source& source = places[index];
    if (!index) return "null";
    return "[" + json(source.file) + "," + std::to_string(source.line) + "," + json(source.function) + "]";
  };
  const auto one_switch = [&](const Switch& each) {
    return json_object({{"thread", json(each.thread)},
                        {"site", place(place_of(each.site))},
                        {"moment", json(kMomentNames[static_cast<int>(moment_of(each.site))])},
                        {"visit", whole(each.visit)},
                        {"to", json(each.to)},
                        {"expired", json(each.expired)},
                        {"users_site", place(each.users_place)},
                        {"other_site", place(each.other_place)},
                        {"was_sleep", whole(each.was_sleep)},
                        {"held", json_list(each.held, place)}});
  };
  const auto one_thread = [](const Thread& thread) { return "[" + json(thread.id) + "," + json(thread.name) + "]"; };
  const auto table = [&](const Points& each) {
    return json_list(each.counts, [&](const auto& row) { return json_list(row, whole); });
  };
  std::set<std::string> sync_files;
  for (const Place each : sync_places) sync_files.insert(places[each].file);

  const std::string draft = path + ".draft";
  std::ofstream(draft) << json_object({{"end", json(end)},
                                       {"could_wake", json_outsiders(could_wake)},
                                       {"outsiders", json_outsiders(outsiders | could_wake)},
                                       {"error", json(error)},
                                       {"forced_ms", whole(forced_time / kMilli)},
                                       {"longest_repetition", whole(longest_repetition)},
                                       {"step_ns", whole(pace.step())},
                                       {"points", json_list(points, table)},
                                       {"sync_files", json_list(sync_files, json)},
                                       {"names", json_list(threads, one_thread)},
                                       {"switches", json_list(switches, one_switch)}});
  std::rename(draft.c_str(), path.c_str());
}

}  // namespace hangsafe::explore

#include <map>
#include <unordered_set>

#include "journal/reader.h"

namespace hangsafe::journal {
namespace {

// What has to be looked up by id while records become nodes.
class Index {
 public:
  explicit Index(const Image& image) {
    for (const Record& record : image.records) {
      const Body& body = record.body;
      if (!body.id || record.version % 2) continue;
      if (body.flags & kMoreEdges) {
        more_edges_[{body.id, body.generation, body.index}] = &body;
      } else if ((body.flags & kStream) && body.index < image.markers.size()) {
        markers_[body.id] = &image.markers[body.index];
      }
    }
  }

  const Marker* marker(Id id) const {
    const auto found = markers_.find(id);
    return found == markers_.end() ? nullptr : found->second;
  }

  // Each run is handed out once, so that a corrupt file cannot multiply its edges.
  std::vector<Edge> take_edges(const Body& body) {
    std::vector<Edge> edges;
    const Body* part = &body;
    for (uint32_t run = 0;; ++run) {
      edges.insert(edges.end(), part->edges, part->edges + std::min<size_t>(part->edge_count, kInlineEdges));
      const auto next = more_edges_.extract({body.id, body.generation, run});
      if (!next) return edges;
      part = next.mapped();
    }
  }

 private:
  std::map<std::tuple<Id, uint32_t, uint32_t>, const Body*> more_edges_;
  std::unordered_map<Id, const Marker*> markers_;
};

void add_targets(Index& index, graph::Node& node, Snapshot::Source& source) {
  const Body& body = source.record->body;
  const std::vector<Edge> edges = index.take_edges(body);
  if (edges.size() != body.edge_count) node.provable = false;
  for (const Edge& edge : edges) {
    if (source.marker && static_cast<uint32_t>(source.marker->words[0]) != edge.site) continue;
    // The GPU is a waker that cannot clear an edge, so the reader does it.
    const Marker* target = index.marker(edge.target);
    if (target && edge.until && reached(target->words[0], edge.until)) {
      if (node.mode == graph::Mode::any) node.provable = false;
      continue;
    }
    node.targets.push_back(edge.target);
    source.target_sites.push_back(source.marker ? 0 : edge.site);
  }
}

void describe_thread(const Image& image, const Record& record, graph::Node& node) {
  const Body& body = record.body;
  node.worker = body.state == State::worker;
  node.expected_for = seconds_between(image.now_ns, body.expected_until_ns);
  if (!is_waiting(record)) {
    if (body.flags & kWorking) node.excuse = graph::Excuse::work;
    return;
  }
  const double seconds = seconds_between(body.since_ns, image.now_ns);
  node.idle = body.flags & kIdle;
  node.wait = {
      .serial = body.serial,
      .since_ns = body.since_ns,
      .seconds = seconds,
      .quiet_for = std::min(seconds, seconds_between(0, record.quiet_ns)),
      .raisable = (body.flags & kRaisable) != 0,
      .exiting = (body.flags & kExiting) != 0,
  };
  // It is about to raise.
  if (record.failed == body.serial) node.provable = false;
}

}  // namespace

Snapshot::Snapshot(const Image& image) : image(image) {
  const bool complete = image.header.unrecorded == 0;
  Index index(image);
  std::unordered_set<Id> threads;
  for (const Record& record : image.records) {
    const Body& body = record.body;
    if (!body.id || (body.flags & kMoreEdges)) continue;
    graph::Node& node = nodes.emplace_back();
    Source& source = sources.emplace_back(Source{&record, index.marker(body.id), {}});
    node.id = body.id;
    node.version = record.version;
    node.progress = record.progress;
    node.thread = is_thread(body.id);
    if (node.thread) threads.insert(body.id);
    if (record.version % 2) {
      node.provable = false;
      continue;
    }
    node.mode = body.flags & kAnyOf ? graph::Mode::any : graph::Mode::all;
    node.provable = complete && !(body.flags & kUnprovable);
    if (source.marker) node.progress = source.marker->words[0] + source.marker->words[1] * 0x9e3779b97f4a7c15;
    if (node.thread) describe_thread(image, record, node);
    if (!node.thread || node.wait) add_targets(index, node, source);
    if (node.wait && node.mode == graph::Mode::all && wants_gil(image.header, record)) {
      node.targets.push_back(image.header.gil.node);
      source.target_sites.push_back(0);
    }
  }

  std::vector<Id> gone;
  for (const graph::Node& node : nodes) {
    for (Id target : node.targets) {
      // After an overflow, a missing thread may only be unrecorded.
      if (complete && is_thread(target) && threads.insert(target).second) gone.push_back(target);
    }
  }
  for (Id id : gone) {
    nodes.push_back({.id = id, .mode = graph::Mode::gone, .thread = true});
    sources.push_back({});
  }
}

}  // namespace hangsafe::journal

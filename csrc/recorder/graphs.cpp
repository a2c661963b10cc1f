// Follows what is captured into graphs, from the capture to each executable. Nothing is added to a graph.
#include "recorder/state.h"

namespace hangsafe::recorder {
namespace {

std::pair<Word, pthread_t> capture_key(Word stream) {
  return {stream, stream == kPerThreadStream ? ::pthread_self() : pthread_t{}};
}

std::shared_ptr<const Graph> contents_of(Recorder& recorder, Word graph) {
  const auto found = recorder.graphs.find(graph);
  return found == recorder.graphs.end() ? nullptr : found->second;
}

void set_contents(Recorder& recorder, Word graph, std::shared_ptr<const Graph> contents) {
  if (contents) {
    recorder.graphs[graph] = std::move(contents);
  } else {
    recorder.graphs.erase(graph);
  }
}

void extend(Recorder& recorder, Word graph, const Graph* more) {
  if (!more) return;
  const auto before = contents_of(recorder, graph);
  auto contents = before ? std::make_shared<Graph>(*before) : std::make_shared<Graph>();
  contents->add(*more);
  recorder.graphs[graph] = std::move(contents);
}

// The capture is entered first, so that no marker or question can come between its start and the record of it.
int begin_capture(Recorder& recorder, const Call& call, Function real, Arguments& arguments) {
  const Word stream = stream_handle(call, arguments.at[0]);
  Lock lock(recorder.mutex);
  const bool is_new = recorder.captures.try_emplace(capture_key(stream)).second;
  recorder.answered.wait(lock, [&] { return !recorder.asking_about; });
  lock.unlock();
  const int status = arguments.pass_to(real);
  const uint64_t id = status == 0 ? recorder.driver.capture_of(stream) : 0;
  lock.lock();
  if (status == 0) {
    recorder.captures[capture_key(stream)] = {*call.words ? arguments.at[1] : 0, id};
  } else if (is_new) {
    recorder.captures.erase(capture_key(stream));
  }
  return status;
}

int end_capture(Recorder& recorder, const Call& call, Function real, Arguments& arguments) {
  const Word stream = stream_handle(call, arguments.at[0]);
  const int status = arguments.pass_to(real);
  if (status != 0 && recorder.driver.capture_of(stream)) return status;
  const Lock lock(recorder.mutex);
  const auto capture = recorder.captures.extract(capture_key(stream));
  const auto contents = recorder.captured.extract(capture ? capture.mapped().id : 0);
  if (status != 0 || !capture) return status;
  Word graph = capture.mapped().graph;
  if (!graph && arguments.at[1]) recorder.graphs.erase(graph = *reinterpret_cast<Word*>(arguments.at[1]));
  if (graph && contents) extend(recorder, graph, &contents.mapped());
  return status;
}

Word child_graph_in(Word node_parameters) {
  struct Parameters {  // The start of a CUgraphNodeParams.
    int type;
    int reserved[3];
    Word graph;
  };
  constexpr int kChildGraph = 4;
  const auto& parameters = *reinterpret_cast<const Parameters*>(node_parameters);
  return parameters.type == kChildGraph ? parameters.graph : 0;
}

}  // namespace

void Graph::add(const Graph& other) {
  for (Label* kernel : other.kernels) add(kernel);
  collectives.insert(collectives.end(), other.collectives.begin(), other.collectives.end());
}

void Graph::add(Label* kernel) {
  constexpr size_t kMostKernels = 64;
  if (kernels.size() < kMostKernels && !std::ranges::count(kernels, kernel)) kernels.push_back(kernel);
}

int intercept_graph_call(Recorder& recorder, const Call& call, Function real, Arguments& arguments) {
  if (call.role == Role::begin_capture) return begin_capture(recorder, call, real, arguments);
  if (call.role == Role::end_capture) return end_capture(recorder, call, real, arguments);
  if (call.role == Role::destroy_graph) {  // Beforehand, as another thread may get the same handle at once.
    const Lock lock(recorder.mutex);
    recorder.graphs.erase(arguments.at[0]);
  }
  const int status = arguments.pass_to(real);
  if (status != 0) return status;
  const Word other = call.at == kNone ? 0 : arguments.at[call.at];
  const Lock lock(recorder.mutex);
  if (call.role == Role::set_graph) {
    set_contents(recorder, *reinterpret_cast<Word*>(arguments.at[0]), contents_of(recorder, other));
  } else if (call.role == Role::update_graph) {
    set_contents(recorder, arguments.at[0], contents_of(recorder, other));
  } else if (call.role != Role::destroy_graph) {
    const Word child = call.role == Role::add_child_graph ? other : child_graph_in(other);
    extend(recorder, arguments.at[1], contents_of(recorder, child).get());
  }
  return status;
}

}  // namespace hangsafe::recorder

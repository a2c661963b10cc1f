#include "agent/spans.h"

#include <structmember.h>

#include <charconv>

namespace hangsafe::agent {
namespace {

constexpr size_t kMostShown = 1024;
constexpr size_t kMostPathBytes = 28;

// A link in the ring of open work, which is in the order of its beginnings.
struct Work {
  Work *older = this, *newer = this;
  int64_t began_ns = 0;
};

// A forked child starts with none, and leaves its parent's alone.
struct OpenSpans {
  journal::Journal* journal;
  int generation;
  Work ends;
  size_t shown = 0;
};

OpenSpans& open_spans() {
  static OpenSpans* spans = nullptr;
  if (!spans || spans->journal != journal::Journal::current())
    spans = new OpenSpans{&bindings::the_journal(), spans ? spans->generation + 1 : 0};
  return *spans;
}

// What Python sees, in a layout that `offsetof` is defined for.
struct SpanObject {
  PyObject head;
  PyObject *name, *role, *key, *queue, *streams, *task, *among, *outer;  // Each may be null.
};

struct Span : SpanObject {
  int client;
  int generation;        // That of the OpenSpans that it began among.
  Work work;             // In the ring while it counts.
  journal::Entry entry;  // Its edges lead to its thread, and later to its task.

  bool is_shown() const { return entry.is_open_in(journal::Journal::current()); }
};

static_assert(sizeof(Span) <= 512, "CPython allocates larger objects more slowly");

PyTypeObject* span_type = nullptr;
PyObject* current_span = nullptr;
PyObject* request_role = nullptr;

Span& as_span(PyObject* object) {
  return *reinterpret_cast<Span*>(object);
}

std::string_view text_of(PyObject* text) {
  Py_ssize_t size;
  const char* bytes = text ? PyUnicode_AsUTF8AndSize(text, &size) : nullptr;
  if (text && !bytes) PyErr_Clear();
  return bytes ? std::string_view(bytes, size) : "-";
}

// Text that is put together without allocating. What does not fit is left out.
class Words {
 public:
  Words& operator<<(std::string_view text) { return size_ += text.copy(bytes_ + size_, sizeof bytes_ - size_), *this; }
  Words& operator<<(int64_t number) {
    char digits[20];
    return *this << std::string_view(digits, std::to_chars(digits, std::end(digits), number).ptr);
  }
  operator std::string_view() const { return {bytes_, size_}; }

 private:
  char bytes_[128];
  size_t size_ = 0;
};

Words name_of_request(PyObject* method, PyObject* path) {
  std::string_view whole = text_of(path), start = whole.substr(0, std::min(whole.find('?'), kMostPathBytes));
  while (!start.empty() && start.size() < whole.size() && (whole[start.size()] & 0xc0) == 0x80) start.remove_suffix(1);
  return Words() << "request \"" << text_of(method) << " " << start << "\"";
}

// The detail is as marks.SPAN says.
void show_span(Span& span, int64_t due_ns) {
  Words detail;
  detail << "agent span " << text_of(span.role) << " " << text_of(span.key) << " " << text_of(span.queue) << " ";
  journal::set_text(span.entry.body.detail, detail << span.client << " " << due_ns << (span.task ? " 1" : " 0"));
  span.entry.publish();
}

void open_span(Span& span, std::string_view name) {
  static const journal::Kind kind = journal::intern_kind("span");
  const journal::Edge thread{bindings::this_thread().id()};
  OpenSpans& spans = open_spans();
  span.generation = spans.generation;
  const int64_t now = journal::now_ns();
  if (const std::string_view role = text_of(span.role); role == "request" || role == "job" || role == "call") {
    span.work = {spans.ends.older, &spans.ends, now};
    spans.ends.older = spans.ends.older->newer = &span.work;
    journal::store(spans.journal->header().oldest_work_ns, spans.ends.newer->began_ns);
  }
  if (spans.shown >= kMostShown) return;
  ++spans.shown;
  journal::Body& body = span.entry.body;
  span.entry.open(*spans.journal);
  body.kind = kind, body.flags = journal::kUnprovable, body.since_ns = now;
  journal::set_text(body.name, name);
  span.entry.set_edges({&thread, 1});
  show_span(span, 0);
}

// It stays in the journal, but its age and its end no longer count.
void stop_counting(Span& span, PyObject* = nullptr) {
  Work& work = span.work;
  if (!std::exchange(work.began_ns, 0) || !journal::Journal::current()) return;
  OpenSpans& spans = open_spans();
  if (span.generation != spans.generation) return;
  work.older->newer = work.newer, work.newer->older = work.older;
  journal::Header& header = spans.journal->header();
  journal::store(header.oldest_work_ns, spans.ends.newer->began_ns);
  journal::add(header.finished_work, 1);
}

void close_span(Span& span) {
  stop_counting(span);
  if (span.is_shown()) --open_spans().shown;
  span.entry.close();
}

void begin_span(Span& span, PyObject* = nullptr) {
  close_span(span);
  open_span(span, bindings::to_utf8(py::reinterpret_borrow<py::object>(span.name ? span.name : Py_None)));
}

void end_span(Span& span, PyObject* = nullptr) {
  close_span(span);
  if (span.among && PyDict_DelItem(span.among, &span.head) != 0) PyErr_Clear();
  Py_CLEAR(span.among);
  Py_CLEAR(span.task);
  Py_CLEAR(span.streams);  // The collector does not see what a span refers to.
}

void make_current(PyObject* span) {
  PyObject* token = PyContextVar_Set(current_span, span);
  if (!token) throw py::error_already_set();
  Py_DECREF(token);
}

void enter_span(Span& span, PyObject*) {
  Py_CLEAR(span.outer);
  if (PyContextVar_Get(current_span, nullptr, &span.outer) != 0) throw py::error_already_set();
  make_current(&span.head);
  begin_span(span);
}

void leave_span(Span& span, PyObject*) {
  end_span(span);
  if (span.outer) make_current(span.outer);
  Py_CLEAR(span.outer);
}

void show_timer(Span& span, PyObject* due) {
  if (span.is_shown()) show_span(span, static_cast<int64_t>(std::min(py::handle(due).cast<double>(), 1e9) * 1e9));
}

void show_task(Span& span, PyObject* node) {
  if (!span.is_shown()) return;
  span.entry.set_edges(std::array{span.entry.body.edges[0], bindings::edge_to(node)});
  span.entry.publish();
}

template <void (*method)(Span&, PyObject*)>
PyObject* span_method(PyObject* self, PyObject* argument) {
  return bindings::guarded([&] { return method(as_span(self), argument), Py_NewRef(self); });
}

PyObject* make_span(PyObject* name, PyObject* role, PyObject* key, PyObject* queue, int client) {
  Span* span = PyObject_New(Span, span_type);
  if (!span) return nullptr;
  const PyObject head = span->head;
  new (span) Span{{head, Py_NewRef(name), Py_NewRef(role), Py_XNewRef(key), Py_XNewRef(queue)}};
  span->client = client;
  return &span->head;
}

PyObject* new_span(PyTypeObject*, PyObject* args, PyObject* keywords) {
  static const char* names[] = {"name", "role", "key", "queue", "client", nullptr};
  PyObject *name, *role, *key = nullptr, *queue = nullptr;
  int client = -1;
  const bool is_right = PyArg_ParseTupleAndKeywords(args, keywords, "UU|UUi", const_cast<char**>(names), &name, &role,
                                                    &key, &queue, &client);
  return is_right ? make_span(name, role, key, queue, client) : nullptr;
}

void free_span(PyObject* object) {
  Span& span = as_span(object);
  close_span(span);
  for (PyObject* each : {span.name, span.role, span.key, span.queue, span.streams, span.task, span.among, span.outer})
    Py_XDECREF(each);
  span.~Span();
  PyObject_Free(object);
  Py_DECREF(span_type);
}

}  // namespace

py::object enter_request(PyObject* method, PyObject* path) {
  auto span = py::reinterpret_steal<py::object>(make_span(path, request_role, nullptr, nullptr, -1));
  if (!span) throw py::error_already_set();
  as_span(span.ptr()).task = Py_NewRef(Py_None);  // Which one it is matters only once it awaits something.
  make_current(span.ptr());
  open_span(as_span(span.ptr()), name_of_request(method, path));
  return span;
}

void end_request(py::handle span) {
  end_span(as_span(span.ptr()));
}

void bind_spans(py::module_& module) {
  static PyMethodDef methods[] = {{"begin", span_method<begin_span>, METH_NOARGS},
                                  {"end", span_method<end_span>, METH_NOARGS},
                                  {"enter", span_method<enter_span>, METH_NOARGS},
                                  {"leave", span_method<leave_span>, METH_NOARGS},
                                  {"stop_counting", span_method<stop_counting>, METH_NOARGS},
                                  {"show_timer", span_method<show_timer>, METH_O},
                                  {"show_task", span_method<show_task>, METH_O},
                                  {}};
  static PyMemberDef members[] = {
      {"name", T_OBJECT, offsetof(SpanObject, name)},       {"role", T_OBJECT, offsetof(SpanObject, role)},
      {"streams", T_OBJECT, offsetof(SpanObject, streams)}, {"task", T_OBJECT, offsetof(SpanObject, task)},
      {"among", T_OBJECT, offsetof(SpanObject, among)},     {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_span)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(free_span)},
                                {Py_tp_methods, methods},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec{"hangsafe._native.agent.Span", sizeof(Span), 0, Py_TPFLAGS_DEFAULT, slots};
  span_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!span_type || !(current_span = PyContextVar_New("hangsafe.work", Py_None))) throw py::error_already_set();
  request_role = py::str("request").release().ptr();
  module.attr("Span") = py::handle(reinterpret_cast<PyObject*>(span_type));
  module.attr("current_span") = py::handle(current_span);
  module.def("request_name", [](const py::str& method, const py::str& path) {
    return bindings::to_str(name_of_request(method.ptr(), path.ptr()));
  });
}

}  // namespace hangsafe::agent

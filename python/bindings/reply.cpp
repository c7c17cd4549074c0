// Prompts, stop strings, and the readers and grammars of thinking and tool calls.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "base/require.h"
#include "reply/prompt.h"
#include "reply/thinking_budget.h"

namespace nb = nanobind;
using nb::literals::operator""_a;

namespace vdcores {
namespace {

using namespace reply;

std::string to_text(nb::handle value) {
  std::string text;
  if (!nb::try_cast(nb::str(value), text)) refuse("a message or a schema is not valid Unicode");
  return text;
}

Json to_json(nb::handle value, int depth = 0) {
  constexpr int kDeepest = 1000;
  require(depth <= kDeepest, "a message or a schema has too many levels");
  PyObject* object = value.ptr();
  if (value.is_none()) return Json::scalar(Json::kNull, "null");
  if (PyBool_Check(object)) return Json::boolean(object == Py_True);
  if (PyUnicode_Check(object)) return Json::string(to_text(nb::steal(PyUnicode_FromObject(object))));
  if (const double number = PyFloat_Check(object) ? PyFloat_AsDouble(object) : 0; !std::isfinite(number))
    return Json::scalar(Json::kNumber, std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
  if (PyLong_Check(object) || PyFloat_Check(object)) {  // not as a subclass, such as an enum, prints itself
    const nb::object digits = nb::steal((PyLong_Check(object) ? PyLong_Type : PyFloat_Type).tp_repr(object));
    if (!digits.is_valid()) throw nb::python_error();
    return Json::scalar(Json::kNumber, to_text(digits));
  }
  if (PyDict_Check(object)) {
    Json::Members members;
    for (const auto [key, member] : nb::borrow<nb::dict>(value))
      members.emplace_back(to_json(key, depth + 1).text(), to_json(member, depth + 1));
    return Json::object(std::move(members));
  }
  require(PyList_Check(object) || PyTuple_Check(object), "a message or a schema is not JSON");
  Json::Items items;
  for (const nb::handle item : value) items.push_back(to_json(item, depth + 1));
  return Json::array(std::move(items));
}

void construct_expected(Expected* self, const Format& format, const nb::dict& functions, bool must_call,
                        bool may_think, bool starts_thinking, bool constrained, bool continues) {
  Expected expected{&format, {}, may_think, starts_thinking, constrained, continues};
  for (const auto [name, function] : functions) {
    const Json parameters = to_json(function.attr("get")("parameters"));
    const bool is_strict = must_call || static_cast<bool>(nb::bool_(function.attr("get")("strict")));
    const Json grammar = to_json(nb::getattr(function, "grammar", nb::none()));
    expected.functions.push_back({to_text(name), parameters, is_strict, grammar});
  }
  new (self) Expected(std::move(expected));
}

std::string grammar(const Expected& expected, std::string answer, bool must_call, bool parallel,
                    Rules::Tags tags, std::function<bool(const std::string&)> compiles) {
  const GrammarOptions options{std::move(answer), must_call, parallel, std::move(tags), std::move(compiles)};
  const nb::gil_scoped_release no_gil;
  return reply_grammar(expected, options);
}

using PythonRender = std::function<std::pair<std::string, bool>(const std::string&, const std::string&)>;

nb::tuple prompt(std::string_view source, nb::handle messages, nb::handle tools, bool continues,
                 const PythonRender& render) {
  const Json turns = to_json(messages), offered = to_json(tools);
  Prompt result;
  {
    const nb::gil_scoped_release no_gil;
    result = write_prompt(source, turns.items(), offered.items(), continues, [&](const auto&... json) {
      auto [text, failed] = render(json...);
      return Rendering{std::move(text), failed};
    });
  }
  return nb::make_tuple(result.rendering.text, result.rendering.failed, result.shown_tools);
}

void follow(ThinkingBudget& budget, const std::vector<std::pair<int, nb::bytes>>& generated,
            const nb::ndarray<int32_t, nb::ndim<1>, nb::c_contig>& allowed) {
  for (const auto& [token, text] : generated) budget.push(token, {text.c_str(), text.size()});
  budget.narrow({reinterpret_cast<uint32_t*>(allowed.data()), allowed.size()});
}

nb::tuple push(Reader& reader, std::string_view text, bool is_final, bool may_stop) {
  constexpr const char* kKinds[] = {"reasoning", "content", "call", "arguments"};
  const Settled settled = reader.push(text, is_final, may_stop);
  nb::list pieces;
  for (const auto& piece : settled.pieces) pieces.append(nb::make_tuple(kKinds[piece.kind], piece.text));
  return nb::make_tuple(settled.text, settled.content, settled.reasoning, settled.calls, pieces);
}

}  // namespace

void bind_reply(nb::module_& module) {
  nb::class_<StopList>(module, "StopList")
      .def(nb::init<const Strings&, Strings, bool>(), "stops"_a, "hidden"_a, "inclusive"_a = false);
  nb::class_<StopStrings>(module, "StopStrings")
      .def(nb::init<std::shared_ptr<const StopList>>(), "stops"_a)
      .def("push", &StopStrings::push, "text"_a, "final"_a = false, "may_stop"_a = true, "hidden"_a = "")
      .def_prop_ro("hit", &StopStrings::hit);
  nb::class_<Format>(module, "ToolFormat")
      .def_ro("think_open", &Format::think_open)
      .def_ro("think_close", &Format::think_close)
      .def_ro("tags", &Format::tags)
      .def_ro("ends", &Format::ends)
      .def_ro("efforts", &Format::efforts)
      .def_ro("always_may_think", &Format::always_may_think);
  nb::class_<Expected>(module, "ExpectedReply")
      .def("__init__", construct_expected, "tool_format"_a, "functions"_a, "must_call"_a, "may_think"_a,
           "starts_thinking"_a, "constrained"_a, "continues"_a)
      .def_prop_ro("end_of_thinking", [](const Expected& self) { return self.format->end_of_thinking(self); })
      .def("grammar", grammar, "answer"_a, "must_call"_a, "parallel"_a, "tags"_a, "compiles"_a);
  nb::class_<Reader>(module, "ReplyReader")
      .def(nb::init<std::shared_ptr<const Expected>, Strings, bool>(), "expected"_a, "stops"_a, "inclusive"_a)
      .def("push", push, "text"_a, "final"_a, "may_stop"_a)
      .def_prop_ro("hit", &Reader::hit)
      .def_prop_ro("unread", &Reader::unread);
  nb::class_<ThinkingBudget>(module, "ThinkingBudget")
      .def(nb::init<std::shared_ptr<const Expected>, int, std::vector<int>>(), "expected"_a, "tokens"_a,
           "closing"_a)
      .def("follow", follow, "generated"_a, "allowed"_a.noconvert());
  module.def("write_prompt", prompt, "source"_a, "messages"_a, "tools"_a.none(), "continues"_a, "render"_a);
  module.def("format_of", format_of, "template"_a, nb::rv_policy::reference);
  module.def("json_rule", [](const nb::dict& schema) { return json_rule(to_json(schema)); }, "schema"_a);
}

}  // namespace vdcores

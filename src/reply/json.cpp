#include "reply/json.h"

namespace vdcores::reply {

std::string escaped(std::string_view text) {
  constexpr std::string_view kNamed = "\"\\\b\f\n\r\t", kNames = "\"\\bfnrt", kDigits = "0123456789abcdef";
  std::string out;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (const size_t at = kNamed.find(letter); at != kNamed.npos) {
      out += {'\\', kNames[at]};
    } else if (code < 0x20 || code == 0x7F) {
      out += {'\\', 'u', '0', '0', kDigits[code / 16], kDigits[code % 16]};
    } else {
      out += letter;
    }
  }
  return out;
}

struct Json::Node {
  Kind kind = kAbsent;
  std::string text;
  Items items;
  Members members;
  std::map<std::string, size_t, std::less<>> places;
};

Json::Json(Node node) : node_(std::make_shared<const Node>(std::move(node))) {}

Json Json::scalar(Kind kind, std::string text) { return Json(Node{.kind = kind, .text = std::move(text)}); }

Json Json::array(Items items) { return Json(Node{.kind = kArray, .items = std::move(items)}); }

Json Json::object(Members members) {
  Node node{.kind = kObject};
  for (auto& [key, value] : members) {
    const auto [place, is_new] = node.places.emplace(key, node.members.size());
    if (is_new) node.members.emplace_back(std::move(key), Json());
    node.members[place->second].second = std::move(value);
  }
  return Json(std::move(node));
}

const Json::Node& Json::node() const {
  static const Node kNothing;
  return node_ ? *node_ : kNothing;
}

Json::Kind Json::kind() const { return node().kind; }
const std::string& Json::text() const { return node().text; }
const Json::Items& Json::items() const { return node().items; }
const Json::Members& Json::members() const { return node().members; }

bool Json::is_set() const {
  if (kind() == kNull || is_false() || (kind() == kNumber && text() == "0")) return false;
  return !text().empty() || !items().empty() || !members().empty();
}

Json Json::operator[](std::string_view key) const {
  const auto place = node().places.find(key);
  return place == node().places.end() ? Json() : members()[place->second].second;
}

Json Json::with(const std::string& key, const Json& value) const {
  Members more = members();
  more.emplace_back(key, value);
  return object(std::move(more));
}

Json Json::without(std::string_view key) const {
  Members others = members();
  std::erase_if(others, [&](const auto& member) { return member.first == key; });
  return object(std::move(others));
}

std::string Json::dump() const {
  std::string out;
  dump_to(out);
  return out;
}

void Json::dump_to(std::string& out) const {
  if (kind() != kArray && kind() != kObject) {
    out += kind() == kString ? in_quotes(text()) : text();
    return;
  }
  out += kind() == kArray ? '[' : '{';
  const char* separator = "";
  for (const Json& item : items()) {
    out += std::exchange(separator, ", ");
    item.dump_to(out);
  }
  for (const auto& [key, value] : members()) {
    out += std::exchange(separator, ", ") + in_quotes(key) + ": ";
    value.dump_to(out);
  }
  out += kind() == kArray ? ']' : '}';
}

}  // namespace vdcores::reply

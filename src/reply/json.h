#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace vdcores::reply {

/// What goes between the quotes of a string, in JSON and in Lark.
std::string escaped(std::string_view text);
inline std::string in_quotes(std::string_view text) { return '"' + escaped(text) + '"'; }

/// A client's JSON value, or the lack of one. It keeps its keys' order and its numbers' digits, and copies
/// share it, so that references cannot multiply a schema's size.
class Json {
 public:
  enum Kind { kAbsent, kNull, kBoolean, kNumber, kString, kArray, kObject };
  using Items = std::vector<Json>;
  using Members = std::vector<std::pair<std::string, Json>>;

  Json() = default;
  /// `text` is a string's own, or how another scalar is spelled.
  static Json scalar(Kind kind, std::string text);
  static Json boolean(bool value) { return scalar(kBoolean, value ? "true" : "false"); }
  static Json string(std::string text) { return scalar(kString, std::move(text)); }
  static Json array(Items items);
  /// A key that comes again keeps its first place, and takes its last value.
  static Json object(Members members = {});

  Kind kind() const;
  explicit operator bool() const { return kind() != kAbsent; }
  bool is_false() const { return kind() == kBoolean && text() == "false"; }
  bool is_string(std::string_view value) const { return kind() == kString && text() == value; }
  /// Neither absent, null, false, 0 nor empty.
  bool is_set() const;

  // Each is empty for a value of another kind.
  const std::string& text() const;
  const Items& items() const;
  const Members& members() const;
  Json operator[](std::string_view key) const;

  Json with(const std::string& key, const Json& value) const;
  Json without(std::string_view key) const;
  std::string dump() const;

 private:
  struct Node;
  explicit Json(Node node);
  const Node& node() const;
  void dump_to(std::string& out) const;

  std::shared_ptr<const Node> node_;
};

}  // namespace vdcores::reply

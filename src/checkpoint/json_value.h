#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace vdcores {

/// A place in a JSON file. A value of the wrong type or range throws an `InputError` that names the file
/// and the key. As in Python, a file may hold `Infinity` and `NaN`, but reading one of them throws.
class JsonValue {
 public:
  static JsonValue read(const std::filesystem::path& file);
  static JsonValue parse(std::string_view text, const std::string& source);

  /// This object, with the members of the object `text` in place of those that it lacks.
  JsonValue with_defaults(std::string_view text) const;

  /// The object that `with_defaults` was given.
  const JsonValue& defaults() const { return *defaults_; }

  /// False for a missing key and for null.
  explicit operator bool() const;
  bool is_missing() const { return value_ == nullptr; }
  bool is_string() const;
  bool is_list() const;
  bool is_object() const;

  /// A member of an object. Every member of a missing or null value is missing.
  JsonValue operator[](std::string_view key) const;
  /// Sorted by key.
  std::vector<std::pair<std::string, JsonValue>> members() const;
  std::vector<JsonValue> items() const;

  int64_t integer(int64_t least, int64_t most) const;
  double number() const;
  /// Positive, and finite even as a float.
  double positive_number() const;
  bool boolean() const;
  std::string string() const;

  double positive_number_or(double fallback) const { return *this ? positive_number() : fallback; }
  bool boolean_or(bool fallback) const { return *this ? boolean() : fallback; }

  /// Throws "FILE: KEY is VALUE, but OBJECTION".
  [[noreturn]] void reject(std::string_view objection) const;

 private:
  struct Document;

  JsonValue(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string key)
      : document_(std::move(document)), value_(value), key_(std::move(key)) {}

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;
  std::string key_;
  std::shared_ptr<const JsonValue> defaults_;
};

/// The keys of the object `member` in a file that `JsonValue::read` has taken, in the order written.
std::vector<std::string> keys_as_written(const std::filesystem::path& file, const std::string& member);

/// Text from a file, cut short and with control characters escaped, so that it is safe in a message.
std::string printable(std::string_view text);

}  // namespace vdcores

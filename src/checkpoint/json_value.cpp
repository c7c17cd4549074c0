#include "checkpoint/json_value.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <tuple>

#include "base/require.h"
#include "checkpoint/input_file.h"

namespace vdcores {
namespace {

// How transformers stores the numbers that JSON lacks: {"__float__": "Infinity"}.
constexpr auto kFloatTag = "__float__";

bool is_tagged_float(const nlohmann::json& value) {
  return value.is_object() && value.size() == 1 && value.contains(kFloatTag) && value.front().is_string();
}

/// Python also reads and writes those numbers as bare words.
std::string with_floats_tagged(std::string_view text) {
  std::string tagged;
  size_t copied = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') in_string = !in_string;
    if (in_string) {
      if (text[at] == '\\') ++at;
      continue;
    }
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (!text.substr(at).starts_with(word)) continue;
      tagged.append(text, copied, at - copied).append(fmt::format(R"({{"{}":"{}"}})", kFloatTag, word));
      copied = at + word.size();
      at = copied - 1;
      break;
    }
  }
  return tagged.append(text, copied);
}

// Lists and objects are not printed: they may be huge, or nested deeper than the stack.
std::string describe(const nlohmann::json* value) {
  if (value == nullptr) return "missing";
  if (value->is_array()) return "a list";
  if (is_tagged_float(*value)) return printable(value->front().get_ref<const std::string&>());
  if (value->is_object()) return "an object";
  if (value->is_string()) return '"' + printable(value->get_ref<const std::string&>()) + '"';
  return value->dump();
}

std::string text_of(const std::filesystem::path& path) {
  constexpr int64_t kLongest = 256 << 20;
  const InputFile file(path);
  require(file.size() <= kLongest, "{}: has {} bytes, too many for a configuration", path.string(),
          file.size());
  return file.text(0, kLongest);
}

}  // namespace

std::string printable(std::string_view text) {
  constexpr size_t kLongest = 200;
  const std::string quoted = fmt::format("{:?}", text.substr(0, kLongest));
  return quoted.substr(1, quoted.size() - 2) + (text.size() > kLongest ? "..." : "");
}

struct JsonValue::Document {
  std::string source;
  nlohmann::json root;
};

JsonValue JsonValue::read(const std::filesystem::path& file) {
  const std::string text = text_of(file);
  refuse_lfs_pointer(file, text);
  require(!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF"),
          "{}: is saved as UTF-16; save it as UTF-8, as transformers needs too", file.string());
  return parse(text, file.string());
}

JsonValue JsonValue::parse(std::string_view text, const std::string& source) {
  auto document = std::make_shared<Document>();
  document->source = source;
  try {
    document->root = nlohmann::json::parse(with_floats_tagged(text));
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();  // "[exception's id] cause"
    refuse("{}: is not valid JSON: {}", source, printable(message.substr(message.find(' ') + 1)));
  }
  return {document, &document->root, ""};
}

// nlohmann::ordered_json would keep the order, but its lookups are linear and it copies nested values.
std::vector<std::string> keys_as_written(const std::filesystem::path& file, const std::string& member) {
  using Json = nlohmann::json;
  std::vector<std::string> keys;
  bool is_inside = false;
  const auto note = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (event == Json::parse_event_t::key && depth == 1) is_inside = parsed == member;
    if (event == Json::parse_event_t::key && depth == 2 && is_inside)
      keys.push_back(parsed.get<std::string>());
    return true;
  };
  std::ignore = Json::parse(with_floats_tagged(text_of(file)), note, /*allow_exceptions=*/false);
  return keys;
}

JsonValue JsonValue::with_defaults(std::string_view text) const {
  JsonValue completed = *this;
  completed.defaults_ = std::make_shared<const JsonValue>(parse(text, document_->source + " (by default)"));
  return completed;
}

JsonValue::operator bool() const { return value_ != nullptr && !value_->is_null(); }

bool JsonValue::is_string() const { return *this && value_->is_string(); }

bool JsonValue::is_list() const { return *this && value_->is_array(); }

bool JsonValue::is_object() const { return *this && value_->is_object() && !is_tagged_float(*value_); }

JsonValue JsonValue::operator[](std::string_view key) const {
  const nlohmann::json* member = nullptr;
  if (*this) {
    if (!is_object()) reject("it must be an object");
    if (const auto found = value_->find(key); found != value_->end()) member = &*found;
  }
  if (member == nullptr && defaults_ && !(*defaults_)[key].is_missing()) return (*defaults_)[key];
  return {document_, member, key_ + (key_.empty() ? "" : ".") + printable(key)};
}

std::vector<std::pair<std::string, JsonValue>> JsonValue::members() const {
  if (!is_object()) reject("it must be an object");
  std::vector<std::pair<std::string, JsonValue>> members;
  members.reserve(value_->size());
  for (const auto& member : value_->items()) members.emplace_back(member.key(), (*this)[member.key()]);
  return members;
}

std::vector<JsonValue> JsonValue::items() const {
  if (!is_list()) reject("it must be a list");
  std::vector<JsonValue> items;
  items.reserve(value_->size());
  for (const auto& item : *value_)
    items.push_back({document_, &item, fmt::format("{}[{}]", key_, items.size())});
  return items;
}

int64_t JsonValue::integer(int64_t least, int64_t most) const {
  if (*this && value_->is_number_integer()) {
    const auto value = value_->get<int64_t>();
    const bool wrapped = value_->is_number_unsigned() && value < 0;
    if (!wrapped && least <= value && value <= most) return value;
  }
  reject(fmt::format("it must be an integer from {} to {}", least, most));
}

double JsonValue::number() const {
  if (!*this || !value_->is_number()) reject("it must be a finite number");
  return value_->get<double>();
}

double JsonValue::positive_number() const {
  const double value = number();
  if (value < std::numeric_limits<float>::min() || value > std::numeric_limits<float>::max()) {
    reject("it must be a positive number in the range of a float");
  }
  return value;
}

bool JsonValue::boolean() const {
  if (!*this || !value_->is_boolean()) reject("it must be true or false");
  return value_->get<bool>();
}

std::string JsonValue::string() const {
  if (!*this || !value_->is_string()) reject("it must be a string");
  return value_->get<std::string>();
}

void JsonValue::reject(std::string_view objection) const {
  refuse("{}: {} is {}, but {}", document_->source, key_.empty() ? "the content" : key_, describe(value_),
         objection);
}

}  // namespace vdcores

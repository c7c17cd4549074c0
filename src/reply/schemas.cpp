#include "reply/schemas.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

namespace vdcores::reply {
namespace {

constexpr std::array<std::pair<const char*, Json::Kind>, 6> kTypes = {{{"string", Json::kString},
                                                                       {"number", Json::kNumber},
                                                                       {"boolean", Json::kBoolean},
                                                                       {"null", Json::kNull},
                                                                       {"array", Json::kArray},
                                                                       {"object", Json::kObject}}};
constexpr std::array kCombiners = {"allOf", "anyOf", "oneOf"};

/// References can multiply a small schema into any number of others.
class Effort {
 public:
  void spend(size_t members) {
    constexpr size_t kEach = 64, kMost = size_t{1} << 17;
    if ((spent_ += kEach + members) > kMost) throw Unenforceable("so many alternatives");
  }

 private:
  size_t spent_ = 0;
};

Json follow(const Json& reference, const Json& root) {
  const std::string& path = reference.text();
  Json target = path == "#" || path.starts_with("#/") ? root : Json();
  for (size_t slash = 1; slash < path.size() && target;) {
    std::string key;
    for (++slash; slash < path.size() && path[slash] != '/'; ++slash)
      key += path[slash] == '~' && slash + 1 < path.size() ? (path[++slash] == '1' ? '/' : '~') : path[slash];
    target = target[key];
  }
  if (!target) throw Unenforceable("the reference " + reference.dump());
  return target;
}

Json merged(const Json& schema, const Json& rest) {
  if (schema.kind() != Json::kObject) return schema.is_false() ? schema : rest;
  for (const char* key : {"$ref", "allOf", "anyOf", "oneOf", "properties", "required"})
    if (schema[key] && rest[key]) throw Unenforceable(std::string(key) + " both in a schema and beside it");
  Json::Members members = rest.members();
  members.insert(members.end(), schema.members().begin(), schema.members().end());
  return Json::object(std::move(members));
}

Json::Items types_of(const Json& schema) {
  if (const Json type = schema["type"]; type.is_set())
    return type.kind() == Json::kArray ? type.items() : Json::Items{type};
  if (schema["properties"]) return {Json::string("object")};
  Json::Items all;
  for (const auto& [name, kind] : kTypes) all.push_back(Json::string(name));
  return all;
}

/// Whether several parts say together what one object holds.
bool has_parts(const Json& schema) {
  size_t count = schema["allOf"].items().size();
  for (const char* key : {"properties", "anyOf", "oneOf", "$ref"}) count += schema[key] ? 1 : 0;
  return count > 1;
}

bool has_parts_within(const Json& value) {
  return has_parts(value) || std::ranges::any_of(value.items(), has_parts_within) ||
         std::ranges::any_of(value.members(),
                             [](const auto& member) { return has_parts_within(member.second); });
}

bool declares_no_others(const Json& schema) {
  const Json others = schema["additionalProperties"];
  return others.kind() == Json::kBoolean || !others.is_set();
}

class Closer {
 public:
  explicit Closer(const Json& root) : root_(root), definitions_may_be_parts_(has_parts_within(root)) {}

  // A part stays open, since it declares only some of the properties; the whole is held to them all.
  Json closed(const Json& schema) {
    if (schema.kind() != Json::kObject) return schema;
    const bool is_whole = !has_parts(schema);
    Json::Members members = schema.members();
    for (auto& [key, value] : members) {
      const bool lists_definitions = key == "$defs" || key == "definitions";
      const bool lists_options = std::ranges::count(kCombiners, key) != 0;
      if (key == "properties" || key == "prefixItems" || (lists_definitions && !definitions_may_be_parts_) ||
          (lists_options && is_whole)) {
        value = each_closed(value);
      } else if (key == "items" || key == "additionalProperties") {
        value = closed(value);
      }
    }
    Json result = Json::object(std::move(members));
    if (!declares_no_others(result) || result["additionalProperties"].is_false()) return result;
    if (is_whole && !result["properties"].is_set()) return result;
    Json::Members declared = is_whole ? Json::Members() : named_by_parts(result);
    if (!is_whole && declared.empty()) return result;
    for (const Property& property : properties(result)) declared.emplace_back(property.name, property.schema);
    return result.with("properties", Json::object(std::move(declared)))
        .with("additionalProperties", Json::boolean(false));
  }

 private:
  Json each_closed(const Json& schemas) {
    Json::Items items = schemas.items();
    Json::Members members = schemas.members();
    for (Json& item : items) item = closed(item);
    for (auto& [name, member] : members) member = closed(member);
    if (schemas.kind() == Json::kArray) return Json::array(std::move(items));
    return schemas.kind() == Json::kObject ? Json::object(std::move(members)) : schemas;
  }

  /// The properties of all the parts, each with any value; or none, if a part declares that there are others.
  Json::Members named_by_parts(const Json& whole) {
    Json::Members names;
    std::set<std::string> followed;
    std::vector<Json> parts = {whole};
    for (size_t i = 0; i < parts.size(); ++i) {
      const Json part = parts[i];
      if (!declares_no_others(part) || part["patternProperties"].is_set()) return {};
      const std::vector<Property> own = properties(part);
      effort_.spend(own.size());
      for (const Property& property : own) names.emplace_back(property.name, Json::boolean(true));
      if (const Json reference = part["$ref"]; reference && followed.insert(reference.text()).second)
        parts.push_back(follow(reference, root_));
      for (const char* key : kCombiners) {
        const Json more = part[key];
        parts.insert(parts.end(), more.items().begin(), more.items().end());
      }
    }
    return names;
  }

  Json root_;
  bool definitions_may_be_parts_;
  Effort effort_;
};

}  // namespace

std::vector<Json> branches(const Json& schema, const Json& root) {
  std::vector<Json> pending = {schema}, result;
  Effort effort;
  const auto add_merged = [&](const Json& part, const Json& rest) {
    effort.spend(part.members().size() + rest.members().size());
    pending.push_back(merged(part, rest));
  };
  const auto add_constant = [&](const Json& value) { result.push_back(Json::object().with("const", value)); };
  while (!pending.empty()) {
    const Json next = std::move(pending.back());
    pending.pop_back();
    const char* choice = next["anyOf"].kind() == Json::kArray ? "anyOf" : "oneOf";
    if (next["$ref"]) {
      add_merged(follow(next["$ref"], root), next.without("$ref"));
    } else if (const Json parts = next["allOf"]; parts.items().size() == 1) {
      add_merged(parts.items().front(), next.without("allOf"));
    } else if (const Json options = next[choice]; options.kind() == Json::kArray) {
      const Json rest = next.without(choice);
      std::for_each(options.items().rbegin(), options.items().rend(),
                    [&](const Json& option) { add_merged(option, rest); });
    } else if (next["const"]) {
      add_constant(next["const"]);
    } else if (const Json values = next["enum"]; values.kind() == Json::kArray) {
      effort.spend(values.items().size());
      std::ranges::for_each(values.items(), add_constant);
    } else if (!next.is_false()) {
      for (const Json& type : types_of(next)) {
        effort.spend(next.members().size());
        result.push_back(next.with("type", type));
      }
    }
  }
  return result;
}

Json::Kind kind_of(const Json& branch) {
  if (branch["const"]) return branch["const"].kind();
  for (const auto& [name, kind] : kTypes)
    if (branch["type"].is_string(name)) return kind;
  return branch["type"].is_string("integer") ? Json::kNumber : Json::kAbsent;
}

std::vector<Property> properties(const Json& schema) {
  const Json declared = schema["properties"], required = schema["required"];
  if ((declared.is_set() && declared.kind() != Json::kObject) ||
      (required.is_set() && required.kind() != Json::kArray))
    throw Unenforceable("properties that are not an object, or a `required` that is not a list");
  std::set<std::string> needed;
  for (const Json& name : required.items()) needed.insert(name.text());
  std::vector<Property> all;
  for (const auto& [name, member] : declared.members())
    all.push_back({name, member, needed.erase(name) != 0});
  for (const Json& name : required.items())
    if (needed.erase(name.text()) != 0) all.push_back({name.text(), Json::boolean(true), true});
  return all;
}

void refuse_keywords(const Json& schema, std::initializer_list<const char*> keywords) {
  std::vector<const char*> all = keywords;
  all.insert(all.end(), {"allOf", "not", "if"});
  for (const char* keyword : all)
    if (schema[keyword].is_set()) throw Unenforceable(keyword);
}

long count_of(const Json& schema, const char* keyword, long fallback) {
  const Json value = schema[keyword];
  if (!value || value.kind() == Json::kNull) return fallback;
  long count = -1;
  std::from_chars(value.text().data(), value.text().data() + value.text().size(), count);
  if (value.kind() != Json::kNumber || count < 0 || value.text().find('e') != std::string::npos)
    throw Unenforceable(keyword);
  return count;
}

Json closed(const Json& schema) { return Closer(schema).closed(schema); }

}  // namespace vdcores::reply

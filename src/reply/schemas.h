// Takes tools' JSON schemas apart, for the formats that write arguments in a syntax of their own.
#pragma once

#include <initializer_list>
#include <stdexcept>

#include "reply/json.h"

namespace vdcores::reply {

/// A grammar cannot hold arguments to what this names.
struct Unenforceable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The schema as alternatives, each with a `const` or a single `type`. An absent one allows any value.
std::vector<Json> branches(const Json& schema, const Json& root);

/// What the values of a branch are. `kAbsent` is for a `type` that JSON does not have.
Json::Kind kind_of(const Json& branch);

struct Property {
  std::string name;
  Json schema;
  bool is_required;
};

/// Those that the schema declares or requires, in its order.
std::vector<Property> properties(const Json& schema);

/// Throws if the schema uses one of these, or combines others in a way that `branches` does not take apart.
void refuse_keywords(const Json& schema, std::initializer_list<const char*> keywords = {});

/// The value of a keyword such as `maxItems`.
long count_of(const Json& schema, const char* keyword, long fallback);

/// The schema, with each object that declares its properties held to them.
Json closed(const Json& schema);

}  // namespace vdcores::reply

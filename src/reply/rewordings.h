// Ways to reword a conversation for a chat template that cannot show it as it is.
#pragma once

#include "reply/format.h"

namespace vdcores::reply {

/// In OpenAI's form. Each has a `role`, and text as its `content`.
using Messages = Json::Items;
using Rewording = std::function<Messages(Messages)>;

/// From the mildest to the most drastic, which is also the order in which they apply.
std::vector<Rewording> rewordings(const Format& format);

/// Whether each message has words, and a `name` that tells who says them.
std::vector<bool> names_speaker(const Messages& messages);

/// Many templates show no ids, so only its place tells which call a result answers.
Messages results_in_order(Messages messages);

inline const std::string kContent = "content", kCalls = "tool_calls";

inline bool is_from(const Json& message, std::string_view role) { return message["role"].is_string(role); }
inline bool has_words(const Json& message) { return !trimmed(message[kContent].text()).empty(); }

inline Json saying(const Json& message, std::string words) {
  return message.with(kContent, Json::string(std::move(words)));
}

inline Json new_message(std::string role, std::string words) {
  return saying(Json::object({{"role", Json::string(std::move(role))}}), std::move(words));
}

/// Changes a member of a call's or a tool's function.
inline Json with_in_function(const Json& call, const std::string& key, const Json& value) {
  return call.with("function", call["function"].with(key, value));
}

}  // namespace vdcores::reply

#include "reply/rewordings.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>

namespace vdcores::reply {
namespace {

const std::string kResultId = "tool_call_id";

using Run = std::span<const Json>;

bool is_result(const Json& message) { return is_from(message, "tool") || is_from(message, "ipython"); }

std::string words_of(Run messages) {
  Strings texts;
  for (const Json& message : messages)
    if (!message[kContent].text().empty()) texts.push_back(message[kContent].text());
  return joined(texts, "\n\n");
}

/// Calls `visit` with each run of messages in which every one `goes_on` from the one before.
void for_each_run(Run messages, const std::function<bool(size_t)>& goes_on,
                  const std::function<void(size_t start, Run run)>& visit) {
  for (size_t start = 0, end = 1; start < messages.size(); start = end++) {
    while (end < messages.size() && goes_on(end)) ++end;
    visit(start, messages.subspan(start, end - start));
  }
}

Messages with_each_call(Messages messages, const std::function<Json(const Json&)>& change) {
  for (Json& message : messages) {
    Json::Items calls = message[kCalls].items();
    std::ranges::transform(calls, calls.begin(), change);
    if (!calls.empty()) message = message.with(kCalls, Json::array(std::move(calls)));
  }
  return messages;
}

/// Messages from `first` on that `is_moved` become the user's, and one with the user's beside them.
Messages as_users(const Messages& messages, size_t first, bool (*is_moved)(const Json&)) {
  const auto is_users = [&](size_t i) {
    return i >= first && (is_moved(messages[i]) || is_from(messages[i], "user"));
  };
  Messages result;
  const auto join = [&](size_t start, Run run) {
    if (is_users(start) && std::ranges::any_of(run, is_moved)) {
      result.push_back(new_message("user", words_of(run)));
    } else {
      result.insert(result.end(), run.begin(), run.end());
    }
  };
  for_each_run(messages, [&](size_t i) { return is_users(i - 1) && is_users(i); }, join);
  return result;
}

bool is_system(const Json& message) { return is_from(message, "system"); }

Messages names_as_text(Messages messages) {
  const std::vector<bool> named = names_speaker(messages);
  for (size_t i = 0; Json& message : messages) {
    if (named[i++])
      message = saying(message.without("name"), message["name"].text() + ": " + message[kContent].text());
  }
  return messages;
}

/// Mistral's templates want 9 letters and digits.
Messages short_ids(Messages messages) {
  const auto shortened = [](const Json& id) {
    return Json::string(fmt::format("{:09x}", std::hash<std::string>()(id.dump()) & 0xFFFFFFFFFULL));
  };
  for (Json& message : messages)
    if (is_from(message, "tool")) message = message.with(kResultId, shortened(message[kResultId]));
  return with_each_call(std::move(messages),
                        [&](const Json& call) { return call.with("id", shortened(call["id"])); });
}

/// Such as those of a call that was cut off, which a client has kept.
Messages arguments_as_objects(Messages messages) {
  return with_each_call(std::move(messages), [](const Json& call) {
    const Json given = call["function"]["arguments"];
    if (given.kind() == Json::kObject) return call;
    return with_in_function(call, "arguments", Json::object({{"arguments", given}}));
  });
}

Messages no_empty_turns(Messages messages) {
  std::erase_if(messages, [](const Json& message) {
    return is_from(message, "assistant") && !has_words(message) && !message[kCalls];
  });
  return messages;
}

/// Each later call goes just before its result.
Messages one_call_a_turn(const Messages& messages) {
  Messages result;
  const auto split = [&](size_t, Run run) {
    const Json::Items calls = run.front()[kCalls].items();
    result.push_back(calls.size() > 1 ? run.front().with(kCalls, Json::array({calls.front()})) : run.front());
    std::multimap<std::string, size_t> places;
    for (size_t i = 0; i < calls.size(); ++i) places.emplace(calls[i]["id"].dump(), i);
    size_t written = 1;
    const auto write_calls_before = [&](size_t end) {
      for (; written < end; ++written)
        result.push_back(new_message("assistant", "").with(kCalls, Json::array({calls[written]})));
    };
    for (const Json& answer : run.subspan(1)) {
      const std::string id = answer[kResultId].dump();
      if (const auto place = places.lower_bound(id); place != places.end() && place->first == id) {
        write_calls_before(place->second + 1);
        places.erase(place);
      }
      result.push_back(answer);
    }
    write_calls_before(calls.size());
  };
  for_each_run(messages, [&](size_t i) { return is_result(messages[i]); }, split);
  return result;
}

/// Later ones stay where they are, as the user's words, so that the prompt's start can be reused.
Messages one_system_message(Messages messages) {
  const auto end = std::ranges::find_if_not(messages, is_system);
  if (end - messages.begin() > 1) {
    messages.front() = saying(messages.front(), words_of({messages.begin(), end}));
    messages.erase(messages.begin() + 1, end);
  }
  return as_users(messages, 1, is_system);
}

/// Joins neighbouring messages of the user, or of the assistant up to its calls.
Messages taking_turns(const Messages& messages) {
  const auto goes_on = [&](size_t i) {
    const Json& before = messages[i - 1];
    return !is_system(before) && !is_result(before) && !before[kCalls] &&
           is_from(messages[i], before["role"].text());
  };
  Messages result;
  for_each_run(messages, goes_on,
               [&](size_t, Run run) { result.push_back(saying(run.back(), words_of(run))); });
  return result;
}

Messages no_system_message(const Messages& messages) { return as_users(messages, 0, is_system); }

/// To Mistral's templates calls and results are no turns, so the user cannot speak after a result.
Messages users_words_in_results(const Messages& messages) {
  Messages result;
  for_each_run(
      messages, [&](size_t i) { return is_result(messages[i - 1]) && is_from(messages[i], "user"); },
      [&](size_t, Run run) { result.push_back(saying(run.front(), words_of(run))); });
  return result;
}

Messages calls_as_text(Messages messages, const Format& format) {
  for (Json& message : messages) {
    Strings calls;
    for (const Json& call : message[kCalls].items()) calls.push_back(call["function"].dump());
    if (calls.empty()) continue;
    const std::string words = has_words(message) ? message[kContent].text() + "\n" : "";
    message = saying(message.without(kCalls), words + format.calls_as_text(calls));
  }
  return messages;
}

Messages results_as_text(Messages messages) {
  for (Json& message : messages) {
    if (is_result(message))
      message = saying(message, "<tool_response>\n" + message[kContent].text() + "\n</tool_response>");
  }
  return as_users(messages, 0, is_result);
}

}  // namespace

std::vector<Rewording> rewordings(const Format& format) {
  const Rewording calls = [&format](Messages messages) { return calls_as_text(std::move(messages), format); };
  return {names_as_text,      short_ids,    arguments_as_objects, no_empty_turns,         one_call_a_turn,
          one_system_message, taking_turns, no_system_message,    users_words_in_results, calls,
          results_as_text,    taking_turns};
}

// One name for all the assistant's turns is the model's own, and it would begin its reply with the label.
std::vector<bool> names_speaker(const Messages& messages) {
  std::set<std::string> assistants;
  for (const Json& message : messages)
    if (is_from(message, "assistant") && message["name"].is_set()) assistants.insert(message["name"].text());
  std::vector<bool> named;
  for (const Json& message : messages) {
    const bool may_tell = is_from(message, "assistant") ? assistants.size() > 1 : !is_result(message);
    named.push_back(may_tell && has_words(message) && !message["name"].text().empty());
  }
  return named;
}

Messages results_in_order(Messages messages) {
  for (auto turn = messages.begin(); turn != messages.end();) {
    std::map<std::string, size_t> places;
    for (const Json& call : (*turn)[kCalls].items()) places.emplace(call["id"].dump(), places.size());
    const auto first = turn + 1;
    turn = std::find_if_not(first, messages.end(), is_result);
    std::multimap<size_t, Json> sorted;
    for (const Json& result : Run(first, turn)) {
      const auto place = places.find(result[kResultId].dump());
      sorted.emplace(place == places.end() ? places.size() : place->second, result);
    }
    std::ranges::transform(sorted, first, [](const auto& entry) { return entry.second; });
  }
  return messages;
}

}  // namespace vdcores::reply

#include "reply/stops.h"

#include <algorithm>
#include <functional>

namespace vdcores::reply {
namespace {

constexpr unsigned char kFirstUnusedByte = 0xF5;

std::string stand_in(size_t number) {
  std::string bytes = "\xFF";
  for (; number != 0; number /= 8) bytes += static_cast<char>(kFirstUnusedByte + number % 8);
  return bytes + "\xFE";
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(kSpace) + 1);
  return text.substr(std::min(text.find_first_not_of(kSpace), text.size()));
}

Found find_whole(std::string_view text, const Strings& markers) {
  Found first{text.size(), {}};
  for (const std::string& marker : markers) {
    const size_t at = text.substr(0, first.at + marker.size()).find(marker);
    if (at < first.at) first = {at, marker};
  }
  return first;
}

size_t find_start(std::string_view text, const Strings& markers) {
  size_t first = text.size();
  for (const std::string& marker : markers) {
    for (size_t at = text.size() - std::min(text.size(), marker.size() - 1); at < first; ++at)
      if (marker.starts_with(text.substr(at))) first = at;
  }
  return first;
}

StopList::StopList(const Strings& stops, Strings hidden, bool inclusive) : inclusive(inclusive) {
  std::erase_if(hidden, [&](const std::string& token) {
    return token.empty() ||
           std::ranges::none_of(stops, [&](const auto& stop) { return stop.find(token) != stop.npos; });
  });
  std::ranges::sort(hidden, std::greater(), [](const std::string& token) { return token.size(); });
  for (const std::string& token : hidden) stand_ins.emplace(token, stand_in(stand_ins.size()));

  for (const std::string& stop : stops) {
    std::string spelling = stop;
    for (const std::string& token : hidden) {
      for (size_t at = spelling.find(token); at != spelling.npos; at = spelling.find(token, at))
        spelling.replace(at, token.size(), stand_ins.at(token));
    }
    if (stops_by_spelling.emplace(stop, stop).second) spellings.push_back(stop);
    if (stops_by_spelling.emplace(spelling, stop).second) spellings.push_back(spelling);
  }
}

std::string StopStrings::push(std::string_view text, bool is_final, bool may_stop, std::string_view hidden) {
  if (const auto named = list_->stand_ins.find(hidden); named != list_->stand_ins.end())
    held_ += named->second;
  held_ += text;
  Found found = may_stop ? find_whole(held_, list_->spellings) : Found{held_.size(), {}};
  if (!found.marker.empty()) {
    hit_ = list_->stops_by_spelling.find(found.marker)->second;
    if (list_->inclusive) found.at += found.marker.size();
  } else if (!is_final) {
    found.at = find_start(held_, list_->spellings);
  }
  std::string settled = held_.substr(0, found.at);
  held_.erase(0, found.at);
  std::erase_if(settled, [](unsigned char byte) { return byte >= kFirstUnusedByte; });
  return settled;
}

}  // namespace vdcores::reply

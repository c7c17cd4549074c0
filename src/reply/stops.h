// Finds stop strings and other markers in UTF-8 text that arrives in pieces of whole characters.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace vdcores::reply {

using Strings = std::vector<std::string>;

inline constexpr std::string_view kSpace = " \t\n\v\f\r";

std::string_view trimmed(std::string_view text);

struct Found {
  size_t at;                ///< the text's end, if nothing was found
  std::string_view marker;  ///< or empty
};

/// The first marker in the text. Of several at one place, the first that is listed.
Found find_whole(std::string_view text, const Strings& markers);

/// Where a marker may be starting, or the text's end.
size_t find_start(std::string_view text, const Strings& markers);

/// Stop strings, which may hold the text of `hidden` tokens, that a reply does not show.
///
/// Bytes that no UTF-8 holds stand in for each such token, in the stop strings and in the text that they
/// search.
struct StopList {
  StopList(const Strings& stops, Strings hidden, bool inclusive);

  std::map<std::string, std::string, std::less<>> stand_ins;  ///< by the token's text
  std::map<std::string, std::string, std::less<>>
      stops_by_spelling;  ///< a model may also write a tag's letters
  Strings spellings;
  bool inclusive;
};

/// Passes text on up to the first stop string, holding back what may become one.
class StopStrings {
 public:
  explicit StopStrings(std::shared_ptr<const StopList> list) : list_(std::move(list)) {}

  /// `hidden` is the text of a token that came before `text`, and is not shown.
  std::string push(std::string_view text, bool is_final, bool may_stop, std::string_view hidden);
  /// The stop string that was found, or nothing.
  const std::string& hit() const { return hit_; }

 private:
  std::shared_ptr<const StopList> list_;
  std::string held_, hit_;
};

}  // namespace vdcores::reply

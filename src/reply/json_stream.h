#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "reply/json.h"

namespace vdcores::reply {

/// Checks JSON as it is written, and passes its text on, so that numbers keep their digits.
class JsonStream {
 public:
  /// With `unique_keys`, a member whose key its object has had is left out. No grammar can bar that in a map.
  explicit JsonStream(bool unique_keys = false) : unique_keys_(unique_keys) {}

  /// The text that is now settled.
  std::string push(std::string_view text);
  /// The kind of the one whole value that has been pushed, or else `kAbsent`.
  Json::Kind finish();

 private:
  enum Next { kValue, kValueOrEnd, kKey, kKeyOrEnd, kColon, kCommaOrEnd, kNothing, kBroken };
  struct Container {
    char closer;
    std::set<std::string> keys;
  };

  void read_in_string(char letter);
  void read_mark(char mark);
  void end_word();
  void end_key();
  void begin_value(Json::Kind kind);
  void end_value();

  bool unique_keys_;
  Next next_ = kValue;
  Json::Kind kind_ = Json::kAbsent;
  std::vector<Container> open_;
  bool in_string_ = false;
  std::string word_, escape_, key_;  // those that are being read
  std::string out_;
  size_t held_from_ = std::string::npos;  // the comma in `out_` before a key that is being read
  size_t dropping_in_ = 0;                // the depth of the object whose member is being left out
};

}  // namespace vdcores::reply

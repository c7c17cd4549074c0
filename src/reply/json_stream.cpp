#include "reply/json_stream.h"

#include <algorithm>
#include <cctype>

namespace vdcores::reply {
namespace {

constexpr size_t kDeepest = 512;  // clients' parsers recurse

bool is_number(std::string_view word) {
  const auto skip = [&](std::string_view letters, size_t most) {
    const size_t count = std::min({word.find_first_not_of(letters), word.size(), most});
    word.remove_prefix(count);
    return count != 0;
  };
  const auto digits = [&] { return skip("0123456789", word.size()); };
  skip("-", 1);
  if (!skip("0", 1) && !digits()) return false;
  if (skip(".", 1) && !digits()) return false;
  if (skip("eE", 1)) {
    skip("+-", 1);
    if (!digits()) return false;
  }
  return word.empty();
}

/// One spelling of an escaped character, so that keys can be compared.
std::string usual_spelling(const std::string& escape) {
  if (escape == "\\/") return "/";
  const int code = escape[1] == 'u' ? std::stoi(escape.substr(2), nullptr, 16) : -1;
  return 0 <= code && code < 0x80 ? escaped(std::string(1, static_cast<char>(code))) : escape;
}

}  // namespace

std::string JsonStream::push(std::string_view text) {
  for (const char letter : text) {
    const bool is_word = std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '+' ||
                         letter == '-' || letter == '.';
    if (!in_string_ && !is_word) end_word();
    if (!in_string_ && (letter == ',' || letter == '}') && dropping_in_ == open_.size()) dropping_in_ = 0;
    if (dropping_in_ == 0) out_ += letter;
    if (next_ == kBroken) continue;
    if (in_string_) {
      read_in_string(letter);
    } else if (is_word) {
      word_ += letter;
    } else {
      read_mark(letter);
    }
  }
  std::string settled = out_.substr(0, held_from_);
  out_.erase(0, held_from_);
  if (held_from_ != std::string::npos) held_from_ = 0;
  return settled;
}

Json::Kind JsonStream::finish() {
  end_word();
  return next_ == kNothing ? kind_ : Json::kAbsent;
}

void JsonStream::read_in_string(char letter) {
  constexpr std::string_view kEscapes = "\"\\/bfnrtu";
  const auto code = static_cast<unsigned char>(letter);
  if (!escape_.empty()) {
    const bool fits = escape_.size() == 1 ? kEscapes.find(letter) != kEscapes.npos : std::isxdigit(code) != 0;
    escape_ += letter;
    if (!fits) {
      next_ = kBroken;
    } else if (escape_[1] != 'u' || escape_.size() == 6) {
      if (next_ == kColon) key_ += usual_spelling(escape_);
      escape_.clear();
    }
  } else if (letter == '\\') {
    escape_ = letter;
  } else if (letter == '"') {
    in_string_ = false;
    next_ == kColon ? end_key() : end_value();
  } else if (code < 0x20) {
    next_ = kBroken;
  } else if (next_ == kColon) {
    key_ += letter;
  }
}

void JsonStream::read_mark(char mark) {
  if (mark == ' ' || mark == '\n' || mark == '\t' || mark == '\r') return;
  const bool may_end = next_ == kValueOrEnd || next_ == kKeyOrEnd || next_ == kCommaOrEnd;
  if (mark == '"') {
    in_string_ = true;
    if (next_ != kKey && next_ != kKeyOrEnd) return begin_value(Json::kString);
    next_ = kColon;
  } else if ((mark == '{' || mark == '[') && open_.size() < kDeepest) {
    begin_value(mark == '{' ? Json::kObject : Json::kArray);
    open_.push_back({mark == '{' ? '}' : ']'});
    if (next_ != kBroken) next_ = mark == '{' ? kKeyOrEnd : kValueOrEnd;
  } else if (may_end && mark == open_.back().closer) {
    open_.pop_back();
    end_value();
  } else if (mark == ':' && next_ == kColon) {
    next_ = kValue;
  } else if (mark == ',' && next_ == kCommaOrEnd) {
    next_ = open_.back().closer == '}' ? kKey : kValue;
    if (next_ == kKey && unique_keys_ && dropping_in_ == 0) held_from_ = out_.size() - 1;
  } else {
    next_ = kBroken;
  }
}

void JsonStream::end_word() {
  if (word_.empty()) return;
  const std::string word = std::exchange(word_, {});
  const bool is_boolean = word == "true" || word == "false";
  if (!is_boolean && word != "null" && !is_number(word)) next_ = kBroken;
  begin_value(is_boolean ? Json::kBoolean : word == "null" ? Json::kNull : Json::kNumber);
  end_value();
}

void JsonStream::end_key() {
  std::string key = std::exchange(key_, {});
  if (unique_keys_ && dropping_in_ == 0 && !open_.back().keys.insert(std::move(key)).second) {
    out_.resize(held_from_);
    dropping_in_ = open_.size();
  }
  held_from_ = std::string::npos;
}

void JsonStream::begin_value(Json::Kind kind) {
  if (next_ != kValue && next_ != kValueOrEnd) next_ = kBroken;
  if (open_.empty()) kind_ = kind;
}

void JsonStream::end_value() {
  if (next_ != kBroken) next_ = open_.empty() ? kNothing : kCommaOrEnd;
}

}  // namespace vdcores::reply

#include "reply/reader.h"

#include <algorithm>

#include "reply/format.h"

namespace vdcores::reply {

Reader::Reader(std::shared_ptr<const Expected> expected, Strings stops, bool inclusive)
    : expected_(std::move(expected)), stops_(std::move(stops)), inclusive_(inclusive) {}

Settled Reader::push(std::string_view text, bool is_final, bool may_stop) {
  text_ += text;
  ended_ = is_final;
  may_stop_ = may_stop;
  if (!reading_) {
    reading_.emplace(read_reply());
  } else if (waiting_) {
    std::exchange(waiting_, nullptr).resume();
  }
  if (reading_->await_ready()) reading_->await_resume();
  return std::exchange(settled_, {});
}

Step<> Reader::read_reply() {
  try {
    co_await expected_->format->read_reply(*this);
  } catch (const Stopped&) {
    text_.clear();
  }
}

std::string Reader::take(size_t count) {
  std::string taken = text_.substr(0, count);
  text_.erase(0, count);
  settled_.text += taken;
  if (call_text_) *call_text_ += taken;
  return taken;
}

size_t Reader::leading_space() const {
  const std::string_view start =
      std::string_view(text_).substr(0, 64);  // it is scanned again with each token
  return std::min(start.find_first_not_of(kSpace), start.size());
}

Step<std::string> Reader::look(Strings options, bool spaced) {
  while (true) {
    const std::string_view head = std::string_view(text_).substr(spaced ? leading_space() : 0);
    bool may_come = false;
    for (const std::string& option : options) {
      if (head.starts_with(option)) co_return option;
      may_come |= option.starts_with(head);
    }
    if (ended_ || !may_come) co_return "";
    co_await more_text();
  }
}

Step<std::string> Reader::peek(Strings options) { return look(std::move(options), true); }

Step<bool> Reader::accept(std::string text, bool spaced) {
  const std::string found = co_await look(Strings(1, text), spaced);
  if (!found.empty()) take((spaced ? leading_space() : 0) + found.size());
  co_return !found.empty();
}

Step<std::string> Reader::expect_any(Strings options) {
  std::string found = co_await peek(std::move(options));
  if (found.empty()) throw MalformedCall();
  take(leading_space() + found.size());
  co_return found;
}

Step<const Function*> Reader::expect_function(std::string (*spell)(const std::string& name)) {
  Strings spellings;
  for (const Function& function : expected_->functions) spellings.push_back(spell(function.name));
  const std::string found = co_await expect_any(spellings);
  co_return &expected_->functions[std::ranges::find(spellings, found) - spellings.begin()];
}

Step<> Reader::close(std::string tag) {
  const bool is_whole = co_await accept(tag);
  if (!is_whole && ended_ && tag.starts_with(text_.substr(leading_space()))) take(text_.size());
}

Step<> Reader::skip(std::string letters) {
  while (true) {
    take(text_.find_first_not_of(letters));
    if (!text_.empty() || ended_) co_return;
    co_await more_text();
  }
}

Step<> Reader::skip_line_ends() {
  co_await skip(" ");
  co_await skip("\n");
}

Step<std::string> Reader::byte() {
  while (text_.empty() && !ended_) co_await more_text();
  co_return take(1);
}

Step<std::string> Reader::until(Strings markers, Sink sink, bool heeds_stops) {
  Strings watched = markers;
  if (heeds_stops) watched.insert(watched.end(), stops_.begin(), stops_.end());
  while (true) {
    Found found = find_whole(text_, may_stop_ ? watched : markers);
    const bool is_over = !found.marker.empty() || ended_;
    if (!is_over) found.at = find_start(text_, watched);
    if (found.at != 0) sink(take(found.at));
    if (is_over) co_return std::string(found.marker);
    co_await more_text();
  }
}

Step<std::string> Reader::through(Strings markers, Sink sink) {
  const std::string found = co_await until(std::move(markers), std::move(sink));
  if (found.empty()) throw MalformedCall();
  co_return take(found.size());
}

Step<std::string> Reader::prose(Piece::Kind kind, Strings markers) {
  const Sink sink = [this, kind, tag_may_follow = !markers.empty()](std::string_view text) {
    const size_t words = tag_may_follow ? text.find_last_not_of(kSpace) + 1 : text.size();
    if (words != 0) say(kind, text.substr(0, words));
    space_ += text.substr(words);
  };
  is_thinking_ = kind == Piece::kReasoning;
  std::string found = co_await until(markers, sink, kind == Piece::kContent);
  is_thinking_ = false;
  if (std::ranges::count(markers, found) == 0) {
    say(kind, take(inclusive_ ? found.size() : 0));
    hit_ = found;
    if (!found.empty()) throw Stopped();
  }
  co_return found;
}

void Reader::drop_space() {
  if (has_content_ && gap_.empty()) gap_ = space_.empty() ? "\n" : space_;
  space_.clear();
}

Step<bool> Reader::calls(std::function<Step<>()> read) {
  call_text_.emplace();
  bool is_call = true;
  try {
    co_await read();
  } catch (const MalformedCall&) {
    is_call = false;
    if (call_) {  // the pieces have carried it as a call already
      settled_.content += std::exchange(gap_, {}) + std::exchange(space_, {}) + *call_text_;
    } else {
      say(Piece::kContent, *call_text_);
    }
  }
  call_text_.reset();
  call_.reset();
  co_return is_call;
}

void Reader::begin_call(const Function& function) {
  call_ = Call{.name = function.name, .json = JsonStream(function.is_strict)};
  settled_.pieces.push_back({Piece::kCall, function.name});
}

void Reader::add_arguments(std::string_view json) {
  const std::string kept = call_->json.push(json);
  call_->arguments += kept;
  add(Piece::kArguments, kept);
}

Sink Reader::arguments_sink() {
  return [this](std::string_view json) { add_arguments(json); };
}

Step<> Reader::string_argument(Strings ends) {
  const Sink sink = [this](std::string_view text) { add_arguments(escaped(text)); };
  add_arguments("\"");
  co_await through(std::move(ends), sink);
  add_arguments("\"");
}

void Reader::end_call() {
  if (call_->json.finish() != Json::kObject) throw MalformedCall();
  settled_.calls.emplace_back(std::move(call_->name), std::move(call_->arguments));
  call_.reset();
  call_text_.emplace();
  drop_space();
}

void Reader::say(Piece::Kind kind, std::string_view words) {
  std::string text;
  if (kind == Piece::kContent && !words.empty()) {
    text = std::exchange(gap_, {});
    has_content_ = true;
  }
  text.append(std::exchange(space_, {})).append(words);
  (kind == Piece::kContent ? settled_.content : settled_.reasoning) += text;
  add(kind, text);
}

void Reader::add(Piece::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (settled_.pieces.empty() || settled_.pieces.back().kind != kind) settled_.pieces.push_back({kind});
  settled_.pieces.back().text += text;
}

}  // namespace vdcores::reply

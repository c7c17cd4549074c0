#include "graph/schedule.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <utility>
#include <variant>

#include "base/require.h"
#include "isa/encoding.h"

namespace vdcores {
namespace {

constexpr std::string_view kFormat = "vdcores-schedule", kVersion = "1";
constexpr std::string_view kSeparators = ", \t\r\n", kWordEnds = ", \t\r\n#[";
constexpr int kMostSms = 4096;

struct Option {
  std::string_view key;
  std::variant<bool*, int*, Split*, LinkChoice*, std::vector<int>*> target;
  int least = 0;
  int most = 1;
};

std::vector<Option> operator_options(Schedule& s) {
  return {{"sms", &s.sms},
          {"tile", &s.tile, 0, 1 << 20},
          {"split", &s.split},
          {"k_splits", &s.k_splits, 0, 16},
          {"link", &s.link},
          {"run_ahead", &s.run_ahead},
          {"poll_early", &s.poll_early},
          {"small_chunk_bytes", &s.small_chunk_bytes, 0, 1 << 16},
          {"narrow_rows", &s.narrow_rows, 0, 32},
          {"pair_loads", &s.pair_loads},
          {"tile_rows", &s.tile_rows, 0, 256},
          {"expert_rows", &s.expert_rows, 0, 256},
          {"sum_experts", &s.sum_experts}};
}

std::vector<Option> all_options(Schedule& s) {
  constexpr int kLarge = 1 << 20;
  std::vector<Option> options = {{"polled_links", &s.polled_links},
                                 {"local_links", &s.local_links},
                                 {"evict_first", &s.evict_first},
                                 {"prefetch", &s.prefetch},
                                 {"polled_rows", &s.polled_rows, 0, kLarge},
                                 {"polled_kib", &s.polled_kib, 0, kLarge},
                                 {"ahead_in_flight", &s.pacing.ahead_in_flight, 1, kMaxSlots},
                                 {"urgent_in_flight", &s.pacing.urgent_in_flight, 1, kMaxSlots},
                                 {"bulk_slots", &s.bulk_slots, 0, kMaxSlots},
                                 {"small_slots", &s.small_slots, 0, kMaxSlots},
                                 {"balance_attention", &s.balance_attention},
                                 {"split_above_kib", &s.split_above_kib, 0, kLarge},
                                 {"decode_rows", &s.decode_rows, 0, 256},
                                 {"deterministic", &s.deterministic},
                                 {"fold_biases", &s.fusions.fold_biases},
                                 {"fold_rope", &s.fusions.fold_rope},
                                 {"fold_head_norms", &s.fusions.fold_head_norms},
                                 {"fold_gates", &s.fusions.fold_gates},
                                 {"merge_siblings", &s.fusions.merge_siblings},
                                 {"fold_norms", &s.fusions.fold_norms},
                                 {"fold_residuals", &s.fusions.fold_residuals},
                                 {"split_norms", &s.fusions.split_norms},
                                 {"cores", &s.cores, 0, kLarge},
                                 {"shared_kib", &s.shared_kib, 0, 1 << 10},
                                 {"bulk_copies", &s.bulk_copies}};
  std::ranges::copy(operator_options(s), std::back_inserter(options));
  return options;
}

std::vector<std::string_view> words_of(Split /*type*/) { return {"auto", "rows", "k"}; }
std::vector<std::string_view> words_of(LinkChoice /*type*/) { return {"auto", "local", "polled", "counter"}; }

/// Removes what comes before the first of `ends` from `text`, and returns it.
std::string_view take_until(std::string_view& text, std::string_view ends) {
  const std::string_view front = text.substr(0, text.find_first_of(ends));
  text.remove_prefix(front.size());
  return front;
}

/// The next "key=value" or "[pattern]", or nothing at the end.
std::string_view take_word(std::string_view& text) {
  for (;; take_until(text, "\n")) {
    text.remove_prefix(std::min(text.find_first_not_of(kSeparators), text.size()));
    if (!text.starts_with('#')) break;
  }
  if (!text.starts_with('[')) return take_until(text, kWordEnds);
  const std::string_view bracketed = text.substr(0, text.find_first_of("]\n") + 1);
  require(bracketed.ends_with(']'), "{:?} lacks its closing bracket", text.substr(0, text.find('\n')));
  text.remove_prefix(bracketed.size());
  return bracketed;
}

std::optional<int> number_in(std::string_view text, int least, int most) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool is_valid =
      error == std::errc{} && end == text.data() + text.size() && value >= least && value <= most;
  return is_valid ? std::optional(value) : std::nullopt;
}

std::vector<int> read_sms(std::string_view text) {
  std::vector<int> sms;
  if (text == "all") return sms;
  for (std::string_view rest = text;; rest.remove_prefix(1)) {
    const std::string_view run = take_until(rest, "+");
    const size_t dash = run.find('-');
    const int lowest = sms.empty() ? 0 : sms.back() + 1;
    const std::optional<int> first = number_in(run.substr(0, dash), lowest, kMostSms);
    const std::optional<int> last =
        dash == std::string_view::npos ? first : number_in(run.substr(dash + 1), first.value_or(0), kMostSms);
    if (!first || !last)
      refuse("sms takes all, or rising numbers and ranges such as 0-31+64, not {:?}", text);
    for (int sm = *first; sm <= *last; ++sm) sms.push_back(sm);
    if (rest.empty()) return sms;
  }
}

std::string write_sms(const std::vector<int>& sms) {
  std::string text;
  for (size_t first = 0, last = 0; first < sms.size(); first = ++last) {
    while (last + 1 < sms.size() && sms[last + 1] == sms[last] + 1) ++last;
    text += fmt::format("{}{}", first > 0 ? "+" : "", sms[first]);
    if (last > first) text += fmt::format("-{}", sms[last]);
  }
  return sms.empty() ? "all" : text;
}

template <class Items, class Name>
std::string listed(const Items& items, Name name) {
  std::string text;
  for (const auto& item : items) text.append(text.empty() ? "" : ", ").append(std::invoke(name, item));
  return text;
}

template <class T>
T read_value(const Option& option, std::string_view text) {
  if constexpr (std::is_enum_v<T>) {
    const std::vector<std::string_view> words = words_of(T{});
    const auto word = std::ranges::find(words, text);
    require(word != words.end(), "{} takes one of {}, not {:?}", option.key, listed(words, std::identity{}),
            text);
    return static_cast<T>(word - words.begin());
  } else if constexpr (std::is_integral_v<T>) {
    if (const std::optional<int> value = number_in(text, option.least, option.most))
      return static_cast<T>(*value);
    refuse("{} takes a whole number from {} to {}, not {:?}", option.key, option.least, option.most, text);
  } else {
    return read_sms(text);
  }
}

std::string written(const Option& option) {
  const auto write = []<class T>(const T* value) -> std::string {
    if constexpr (std::is_enum_v<T>) {
      return std::string(words_of(T{})[static_cast<int>(*value)]);
    } else if constexpr (std::is_integral_v<T>) {
      return std::to_string(*value);
    } else {
      return write_sms(*value);
    }
  };
  return fmt::format("{}={}", option.key, std::visit(write, option.target));
}

/// Returns the pair as a file would have it. `owner` says whose options these are.
std::string assign(const std::vector<Option>& options, std::string_view owner, std::string_view pair) {
  const std::string_view key = take_until(pair, "=");
  const auto option = std::ranges::find(options, key, &Option::key);
  if (option == options.end())
    refuse("there is no option {:?} for {}; the options are {}", key, owner, listed(options, &Option::key));
  const std::string_view value = pair.substr(pair.empty() ? 0 : 1);
  std::visit([&]<class T>(T* target) { *target = read_value<T>(*option, value); }, option->target);
  return written(*option);
}

/// Returns the options as a file would have them.
std::string apply_rule(std::string_view options, Schedule& schedule) {
  std::string applied;
  for (std::string_view pair; !(pair = take_word(options)).empty();)
    applied.append(applied.empty() ? "" : " ")
        .append(assign(operator_options(schedule), "an operator", pair));
  return applied;
}

void add_rule(Schedule& schedule, std::string_view pattern, std::string_view options) {
  require(!pattern.empty() && pattern.find_first_of("]\n") == std::string_view::npos,
          "{:?} is no pattern: it needs a name on one line, without ']'", pattern);
  Schedule trial;
  schedule.rules.push_back({std::string(pattern), apply_rule(options, trial)});
}

void read_header(std::string_view& text) {
  require(take_word(text) == kFormat, "a schedule file begins with '{} {}'", kFormat, kVersion);
  const std::string_view version = take_word(text);
  require(version == kVersion, "its format has version {:?}, and this build reads version {}", version,
          kVersion);
}

Schedule read_options(std::string_view text) {
  Schedule schedule;
  const std::vector<Option> options = all_options(schedule);
  std::string_view word = take_word(text);
  for (; !word.empty() && !word.starts_with('['); word = take_word(text)) assign(options, "a program", word);
  while (!word.empty()) {
    const std::string_view pattern = word.substr(1, word.size() - 2);
    std::string pairs;
    while (!(word = take_word(text)).empty() && !word.starts_with('[')) pairs.append(word).append(" ");
    add_rule(schedule, pattern, pairs);
  }
  return schedule;
}

Schedule read_file(const std::string& path) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr int kMostBytes = 1 << 20;
  std::ifstream file(path, std::ios::binary);
  std::string content(kMostBytes + 1, '\0');
  file.read(content.data(), std::ssize(content));
  require(file.is_open() && !file.bad(), "it is neither key=value options nor a file that can be read");
  require(file.gcount() <= kMostBytes, "it is too large to be a schedule");
  std::string_view text(content.data(), file.gcount());
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  require(text.find('\0') == std::string_view::npos,
          "it is not UTF-8 text; if it is UTF-16, save it again as UTF-8");
  read_header(text);
  return read_options(text);
}

/// Whether the pattern matches all of the name. Only the latest `*` ever needs to take more.
bool matches_whole(std::string_view pattern, std::string_view name) {
  size_t at = 0, after_star = 0, starred_to = 0;
  for (size_t next = 0; next < name.size();) {
    if (at < pattern.size() && pattern[at] == '*') {
      after_star = ++at;
      starred_to = next;
    } else if (at < pattern.size() && pattern[at] == name[next]) {
      ++at, ++next;
    } else if (after_star > 0) {
      at = after_star;
      next = ++starred_to;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', at) == std::string_view::npos;
}

}  // namespace

bool Schedule::Rule::matches(std::string_view name) const {
  return matches_whole(pattern, name) || matches_whole(pattern + ".*", name);
}

Schedule Schedule::parse(std::string_view text_or_path) {
  std::string source = "schedule";
  try {
    std::string_view rest = text_or_path;
    const std::string_view first = take_word(rest);
    std::error_code ignored;
    const bool has_options = first.empty() || first == kFormat || text_or_path.find('=') != std::string::npos;
    if (!has_options || std::filesystem::is_regular_file(text_or_path, ignored)) {
      source = fmt::format("schedule {:?}", text_or_path);
      return read_file(std::string(text_or_path));
    }
    if (first == kFormat) read_header(text_or_path);
    return read_options(text_or_path);
  } catch (const InputError& error) {
    refuse("{}: {}", source, error.what());
  }
}

std::string Schedule::text() const {
  Schedule mine = *this, usual;
  const std::vector<Option> options = all_options(mine), defaults = all_options(usual);
  std::string text = fmt::format("{} {}\n", kFormat, kVersion);
  for (size_t index = 0; index < options.size(); ++index)
    if (written(options[index]) != written(defaults[index])) text += written(options[index]) + "\n";
  for (const Rule& rule : rules) text += fmt::format("[{}] {}\n", rule.pattern, rule.options);
  return text;
}

void Schedule::save(const std::string& path) const {
  std::ofstream file(path, std::ios::binary);
  require(static_cast<bool>(file << text() << std::flush), "schedule: {:?} cannot be written", path);
}

Schedule& Schedule::set(std::string_view pattern, std::string_view options) {
  try {
    add_rule(*this, pattern, options);
  } catch (const InputError& error) {
    refuse("schedule: {}", error.what());
  }
  return *this;
}

Schedule Schedule::of(std::string_view name) const {
  Schedule own = *this;
  for (const Rule& rule : std::exchange(own.rules, {}))
    if (rule.matches(name)) apply_rule(rule.options, own);
  return own;
}

std::vector<std::string> Schedule::unmatched(const std::vector<NodeInfo>& nodes) const {
  std::vector<std::string> patterns;
  for (const Rule& rule : rules)
    if (std::ranges::none_of(nodes, [&](const NodeInfo& node) { return rule.matches(node.name); }))
      patterns.push_back(rule.pattern);
  return patterns;
}

Machine Schedule::narrowed(Machine machine) const {
  const int shared_bytes = shared_kib * 1024 - code::kControlBytes;
  require(cores <= machine.cores, "schedule: cores={}, but {} has {}", cores, machine.name, machine.cores);
  require(shared_bytes <= machine.shared_bytes, "schedule: shared_kib={} is more than {} has", shared_kib,
          machine.name);
  require(shared_kib == 0 || shared_bytes > 0,
          "schedule: shared_kib={} is less than the runtime itself takes", shared_kib);
  if (cores > 0) machine.cores = cores;
  if (shared_kib > 0) machine.shared_bytes = shared_bytes;
  machine.bulk_copies = machine.bulk_copies && bulk_copies;

  const auto check_sms = [&](const std::vector<int>& wanted, std::string_view pattern) {
    require(std::ranges::all_of(wanted, [&](int sm) { return sm >= 0 && sm < machine.cores; }),
            "schedule: [{}] has sms={}, but on {} they go from 0 to {}", pattern, write_sms(wanted),
            machine.name, machine.cores - 1);
  };
  check_sms(sms, "*");
  for (const Rule& rule : rules) {
    Schedule own;
    apply_rule(rule.options, own);
    check_sms(own.sms, rule.pattern);
  }
  return machine;
}

}  // namespace vdcores

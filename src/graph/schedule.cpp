#include "graph/schedule.h"

#include <algorithm>
#include <charconv>
#include <string>
#include <variant>
#include <vector>

#include "base/require.h"
#include "isa/encoding.h"

namespace vdcores {
namespace {

struct Option {
  std::string_view key;
  std::variant<bool*, int*> target;
  int least = 0;
  int most = 1;
};

std::vector<Option> options_of(Schedule& s) {
  constexpr int kLarge = 1 << 20;
  return {{"run_ahead", &s.run_ahead},
          {"polled_links", &s.polled_links},
          {"local_links", &s.local_links},
          {"poll_early", &s.poll_early},
          {"evict_first", &s.evict_first},
          {"polled_rows", &s.polled_rows, 0, kLarge},
          {"ahead_in_flight", &s.pacing.ahead_in_flight, 1, kMaxSlots},
          {"urgent_in_flight", &s.pacing.urgent_in_flight, 1, kMaxSlots},
          {"prefetch", &s.pacing.prefetch, 0, 64},
          {"prefetch_cycles", &s.pacing.prefetch_cycles, 0, kLarge},
          {"bulk_slots", &s.bulk_slots, 0, kMaxSlots},
          {"small_slots", &s.small_slots, 0, kMaxSlots},
          {"small_chunk_bytes", &s.small_chunk_bytes, 0, 1 << 16},
          {"k_splits", &s.k_splits, 0, 16},
          {"balance_attention", &s.balance_attention},
          {"split_above_kib", &s.split_above_kib, 0, kLarge},
          {"cores", &s.cores, 0, kLarge},
          {"shared_kib", &s.shared_kib, 0, 1 << 10},
          {"bulk_copies", &s.bulk_copies}};
}

void assign(const std::vector<Option>& options, std::string_view pair) {
  const size_t equals = pair.find('=');
  const std::string_view key = pair.substr(0, equals);
  const auto option = std::ranges::find(options, key, &Option::key);
  if (option == options.end()) {
    std::string known;
    for (const Option& other : options) known += fmt::format("{}{}", known.empty() ? "" : ", ", other.key);
    refuse("schedule: there is no option '{}'; the options are {}", key, known);
  }
  const std::string text(equals == std::string_view::npos ? "" : pair.substr(equals + 1));
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc{} && *end == '\0' && value >= option->least && value <= option->most,
          "schedule: {} takes a whole number from {} to {}, not '{}'", key, option->least, option->most,
          text);
  std::visit([&]<class T>(T* target) { *target = static_cast<T>(value); }, option->target);
}

}  // namespace

Schedule Schedule::parse(std::string_view text) {
  Schedule schedule;
  const std::vector<Option> options = options_of(schedule);
  while (!text.empty()) {
    const size_t length = std::min(text.find_first_of(", "), text.size());
    if (length > 0) assign(options, text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return schedule;
}

Machine Schedule::narrowed(Machine machine) const {
  const int shared_bytes = shared_kib * 1024 - code::kControlBytes;
  require(cores <= machine.cores, "schedule: cores={}, but {} has {}", cores, machine.name, machine.cores);
  require(shared_bytes <= machine.shared_bytes, "schedule: shared_kib={} is more than {} has", shared_kib,
          machine.name);
  if (cores > 0) machine.cores = cores;
  if (shared_kib > 0) machine.shared_bytes = shared_bytes;
  machine.bulk_copies = machine.bulk_copies && bulk_copies;
  return machine;
}

}  // namespace vdcores

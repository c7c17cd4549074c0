#include "trace/traffic.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/require.h"

namespace vdcores::trace {

int64_t bytes_read(const Program& program, const Load& load, std::span<const int32_t> table) {
  if (load.link == Link::kLocal) return 0;
  if (!load.gather || !load.is_listed() || load.table >= 0) return program.bytes_of(load);
  if (table.empty()) return 0;
  const auto word = [&](int64_t offset) {
    require(offset >= 0 && offset < std::ssize(table),
            "the step table has no word {}, which a load of '{}' needs", offset,
            program.tensors[load.tensor].name);
    return int64_t{table[offset]};
  };
  constexpr int kCountWord = offsetof(Run, count) / sizeof(int32_t);
  const Gather& gather = *load.gather;
  int64_t segments = 0;
  for (int64_t record = 0; record < word(gather.list + 1); ++record)
    segments += word(word(gather.list) + record * gather.record_words + gather.run_word + kCountWord);
  return segments * program.bytes_of(load);
}

std::string shown(std::string_view name) {
  const std::string quoted = fmt::format("{:?}", name);
  return quoted.substr(1, quoted.size() - 2);
}

std::string family_of(std::string_view name) {
  std::string family;
  for (size_t begin = 0; begin <= name.size();) {
    const size_t end = std::min(name.find_first_of("._", begin), name.size());
    const std::string_view part = name.substr(begin, end - begin);
    const bool is_number = !part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos;
    family.append(is_number ? "*" : part).append(name.substr(end, 1));
    begin = end + 1;
  }
  return shown(family);
}

std::string in_bytes(double bytes) {
  if (bytes < 1e3) return fmt::format("{:.0f} B", bytes);
  if (bytes < 1e6) return fmt::format("{:.1f} kB", bytes / 1e3);
  return bytes < 1e9 ? fmt::format("{:.1f} MB", bytes / 1e6) : fmt::format("{:.2f} GB", bytes / 1e9);
}

}  // namespace vdcores::trace

#include "isa/machine.h"

#include <utility>

#include "base/require.h"
#include "isa/encoding.h"

namespace vdcores {

Machine Machine::gpu(std::string name, int sms, int block_shared_bytes, bool bulk_copies) {
  return {.name = std::move(name),
          .cores = sms,
          .shared_bytes = block_shared_bytes - code::kControlBytes,
          .bulk_copies = bulk_copies};
}

Machine Machine::cpu(int threads) {
  // Slots are views on the CPU, so this only bounds what a task may hold.
  constexpr int kSharedBytes = 1 << 20;
  return {
      .name = "cpu", .cores = threads, .shared_bytes = kSharedBytes, .polling = false, .tensor_cores = false};
}

Machine Machine::named(std::string_view name) {
  struct Card {
    std::string_view name;
    int sms, block_kib;
    bool bulk_copies;
  };
  constexpr Card kCards[] = {{"h100", 132, 227, true},     {"h200", 132, 227, true},
                             {"gh200", 132, 227, true},    {"b200", 148, 227, true},
                             {"a100", 108, 163, false},    {"rtx-3070", 46, 99, false},
                             {"rtx-4090", 128, 99, false}, {"rtx-pro-6000", 188, 99, true}};
  std::string known;
  for (const Card& card : kCards) {
    if (card.name == name) return gpu(std::string(name), card.sms, card.block_kib * 1024, card.bulk_copies);
    known += fmt::format("{}{}", known.empty() ? "" : ", ", card.name);
  }
  refuse("no machine is called '{}'; the known ones are {}", name, known);
}

}  // namespace vdcores

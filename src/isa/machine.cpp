#include "isa/machine.h"

#include <utility>

#include "base/require.h"
#include "isa/encoding.h"

namespace vdcores {

Machine Machine::gpu(std::string name, int sms, int block_shared_bytes, int architecture) {
  return {.name = std::move(name),
          .cores = sms,
          .shared_bytes = block_shared_bytes - code::kControlBytes,
          .architecture = architecture,
          .bulk_copies = architecture >= 90};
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
    int sms, block_kib, architecture;
  };
  constexpr Card kCards[] = {{"h100", 132, 227, 90},     {"h100-pcie", 114, 227, 90},
                             {"h200", 132, 227, 90},     {"gh200", 132, 227, 90},
                             {"b200", 148, 227, 100},    {"a100", 108, 163, 80},
                             {"a10", 72, 99, 86},        {"l4", 58, 99, 89},
                             {"l40s", 142, 99, 89},      {"rtx-3070", 46, 99, 86},
                             {"rtx-3090", 82, 99, 86},   {"rtx-4090", 128, 99, 89},
                             {"rtx-5090", 170, 99, 120}, {"rtx-pro-6000", 188, 99, 120}};
  std::string known;
  for (const Card& card : kCards) {
    if (card.name == name) return gpu(std::string(name), card.sms, card.block_kib * 1024, card.architecture);
    known += fmt::format("{}{}", known.empty() ? "" : ", ", card.name);
  }
  refuse("no machine is called '{}'; the known ones are {}", name, known);
}

}  // namespace vdcores

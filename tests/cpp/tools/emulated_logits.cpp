// Teacher-forced logits from the GPU's kernel in the emulator, so that the Python tests can compare them
// with transformers'.
//
//   emulated_logits FOLDER ROWS_PER_STEP "ID ID ..."... > raw floats
#include <algorithm>
#include <cstdio>
#include <iterator>
#include <sstream>
#include <string>

#include "support/devices.h"
#include "support/engines.h"

int main(int argc, char** argv) try {
  using namespace vdcores;
  using namespace vdcores::testing;
  if (argc < 4) throw InputError("give a folder, the rows of a step, and sequences of token ids");
  std::vector<std::vector<Token>> sequences;
  for (int index = 3; index < argc; ++index) {
    std::istringstream ids(argv[index]);
    sequences.emplace_back(std::istream_iterator<Token>(ids), std::istream_iterator<Token>());
  }
  const int rows = std::stoi(argv[2]);
  Engine engine = engine_on(
      open(Device::kEmulator), open_model(argv[1]),
      {.quantization = "packed12", .max_num_seqs = 16, .max_num_batched_tokens = std::max(rows, 16)});
  for (const std::vector<float>& logits : engine.logits(sequences, rows))
    if (std::fwrite(logits.data(), sizeof(float), logits.size(), stdout) != logits.size()) return 1;
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}

// Generates tokens without Python.   Usage: generate MODEL [TOKEN_ID...]
// MODEL is a Hugging Face folder, or a shape such as smollm2-135m to fill with random weights.

#include <vdcores/engine.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) try {
  vdcores::Request request{.sampling = {.max_tokens = 8, .temperature = 0}};
  for (int i = 2; i < argc; ++i) request.prompt_token_ids.push_back(std::stoi(argv[i]));
  if (argc <= 2) request.prompt_token_ids = {1, 2, 3};

  vdcores::Engine engine(argc > 1 ? argv[1] : "smollm2-135m", {.max_model_len = 256, .max_num_seqs = 1});
  engine.add(request);
  while (engine.has_work())
    for (const vdcores::Output& output : engine.step()) {
      if (!output.error.empty()) throw vdcores::Error(output.error);
      if (output.token) std::cout << *output.token << (output.finish_reason ? "\n" : " ") << std::flush;
    }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 2;
}

#include "compiler/passes.h"

namespace vdcores::compiler {

void check_working_sets(const Program& program) {
  for (int core = 0; core < std::ssize(program.cores); ++core)
    for (int index = 0; const Task& task : program.cores[core].tasks) {
      int64_t bytes = program.nodes[task.node].scratch_bytes;
      for (const TaskInput& input : task.inputs)
        if (const Load* load = program.cores[core].load_of(input))
          bytes += program.chunk_layout(*load).bytes();
      if (bytes > program.machine.shared_bytes)
        refuse("{} needs {} bytes at once for its chunks, held ranges and scratch, but a core of {} has {}",
               program.describe(core, index), bytes, program.machine.name, program.machine.shared_bytes);
      ++index;
    }
}

}  // namespace vdcores::compiler

#include "isa/verifier.h"

#include <utility>

#include "isa/verifier/checks.h"

namespace vdcores {

VerifiedProgram::VerifiedProgram(Program program) : program_(std::move(program)) {
  // Each check relies on those before it.
  verifier::check_form(program_);
  verifier::check_dependencies(program_);
  verifier::check_held_memory(program_);
  verifier::check_arenas(program_);
}

}  // namespace vdcores

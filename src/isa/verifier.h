#pragma once

#include "isa/program.h"

namespace vdcores {

/// A program that has passed the verifier. Runtimes take no other.
///
/// Proved: every region is in bounds and fits its slots; every read has a writer and waits for it, and
/// a gather for the indices that the run computes; nothing is written twice; memory is reused only after its
/// last reader; no wait lasts for ever.
///
/// Not proved, because it depends on the step table: that scattered writes are disjoint and
/// complete, and that state read as it was before the run is not overwritten under the reader.
class VerifiedProgram {
 public:
  /// Throws `InputError` naming the task at fault.
  explicit VerifiedProgram(Program program);

  const Program& operator*() const { return program_; }
  const Program* operator->() const { return &program_; }

 private:
  Program program_;
};

}  // namespace vdcores

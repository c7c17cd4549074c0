#include "engine/speculation/method.h"

#include "engine/sequence.h"

namespace vdcores {

Token DraftMethod::place_of(const Sequence& sequence, int index) const {
  return draft_of_slot(sequence.slot, index);
}

float DraftMethod::chance(int /*matched*/) const {
  constexpr float kUsualAcceptance = 0.6F;
  return kUsualAcceptance;
}

}  // namespace vdcores

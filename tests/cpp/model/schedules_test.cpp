// A schedule changes a model's programs, and not its logits.
#include "support/devices.h"
#include "support/engines.h"
#include "support/plain_model.h"

namespace vdcores::testing {
namespace {

class Schedules : public DeviceTest {};

TEST_P(Schedules, LeaveTheLogitsRight) {
  const ModelSource model = tiny_model({.inner = 528, .bias = true});
  const std::vector<Token> tokens = random_tokens(10, model.config.vocab, 1);
  const std::vector<float> exact = plain_logits(model, tokens, Precision::kFloat);
  const double tolerance = 2 * relative_error(plain_logits(model, tokens, Precision::kBf16), exact);
  for (const char* schedule :
       {"link=local sms=1", "link=local run_ahead=0 [*.attention] sms=0 [*.mlp] tile=16",
        "[*.down_proj] split=k link=polled [model.layers.1] link=counter split=rows",
        "fold_biases=0 fold_rope=0 fold_gates=0 merge_siblings=0 fold_norms=0 fold_residuals=0"}) {
    SetUp();
    Engine engine = engine_on(std::move(backend_), model, {.max_num_seqs = 1, .schedule = schedule});
    for (const int rows_per_step : {1, 10})
      EXPECT_LT(relative_error(engine.logits({tokens}, rows_per_step).front(), exact), tolerance) << schedule;
  }
}

VD_TEST_ON_EVERY_DEVICE(Schedules);

}  // namespace
}  // namespace vdcores::testing

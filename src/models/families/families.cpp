#include "models/families/families.h"

#include <fmt/ranges.h>

#include <map>
#include <mutex>
#include <ranges>
#include <utility>

#include "base/require.h"
#include "ops/plugin.h"

namespace vdcores::graph {
namespace {

struct Registry {
  Registry() {
    for (const Family& family : {llama(), mistral(), qwen2(), qwen3()})
      families[family.model_type] = std::make_shared<Family>(family);
  }

  std::mutex mutex;
  // Copying or dropping a function of Python's takes its lock, which must not happen under ours.
  std::map<std::string, std::shared_ptr<const Family>> families;
};

// Never destroyed, since that interpreter may have ended by then.
Registry& registry() {
  static Registry& all = *new Registry;
  return all;
}

}  // namespace

void register_family(Family family) {
  require(!family.model_type.empty() && family.logits, "a family needs a model_type and a function");
  const JsonValue defaults =
      JsonValue::parse(family.defaults, "the defaults of " + printable(family.model_type));
  if (!defaults.is_object()) defaults.reject("it must be an object");
  auto entry = std::make_shared<const Family>(std::move(family));
  const std::scoped_lock lock(registry().mutex);
  std::swap(registry().families[entry->model_type], entry);
}

std::shared_ptr<const Family> family_of(const JsonValue& model_type) {
  const std::vector<Family>& plugged_in = plugin().families;
  std::unique_lock lock(registry().mutex);
  auto families = registry().families;
  lock.unlock();
  for (const Family& family : plugged_in) families[family.model_type] = std::make_shared<Family>(family);
  if (const auto found = families.find(model_type ? model_type.string() : ""); found != families.end())
    return found->second;
  model_type.reject(fmt::format("the supported types are {}", fmt::join(std::views::keys(families), ", ")));
}

}  // namespace vdcores::graph

#include "models/families/families.h"

#include <fmt/ranges.h>

#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "base/require.h"
#include "ops/plugin.h"

namespace vdcores::graph {
namespace {

struct Registry {
  Registry() {
    for (const Family& family :
         {gemma3(), gemma4(), gemma4_unified(), gpt_oss(), llama(), ministral3(), mistral(), mixtral(),
          phi3(), qwen2(), qwen3(), qwen3_5(), qwen3_5_moe(), qwen3_moe()})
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
  for (const std::string& text : {family.defaults, family.multimodal_defaults}) {
    const JsonValue defaults = JsonValue::parse(text, "the defaults of " + printable(family.model_type));
    if (!defaults.is_object()) defaults.reject("it must be an object");
  }
  auto entry = std::make_shared<const Family>(std::move(family));
  const std::scoped_lock lock(registry().mutex);
  std::swap(registry().families[entry->model_type], entry);
}

std::shared_ptr<const Family> family_of(const JsonValue& config) {
  const std::vector<Family>& plugged_in = plugin().families;
  std::unique_lock lock(registry().mutex);
  auto families = registry().families;
  lock.unlock();
  for (const Family& family : plugged_in) families[family.model_type] = std::make_shared<Family>(family);

  const JsonValue model_type = config["model_type"];
  const std::string type = model_type ? model_type.string() : "";
  if (const auto found = families.find(type); found != families.end()) return found->second;
  const JsonValue text_type = config["text_config"]["model_type"];
  std::set<std::string> types, text_types;
  for (const auto& [name, family] : families) {
    types.insert(name);
    if (family->multimodal_type.empty()) continue;
    types.insert(family->multimodal_type);
    if (family->multimodal_type != type) continue;
    if (text_type && text_type.string() == name) return family;
    text_types.insert(name);
  }
  // Of Mistral's two, transformers takes the last here.
  if (!text_types.empty() && !text_type) return families.at(*text_types.rbegin());
  (text_types.empty() ? model_type : text_type)
      .reject(fmt::format("the supported types are {}",
                          fmt::join(text_types.empty() ? types : text_types, ", ")));
}

}  // namespace vdcores::graph

// Has a chat template show a whole conversation.
#pragma once

#include "reply/rewordings.h"

namespace vdcores::reply {

/// What a template writes, or else its error.
struct Rendering {
  std::string text;
  bool failed = false;
};

/// Runs the template on messages and tools, which are JSON.
using Render = std::function<Rendering(const std::string& messages, const std::string& tools)>;

struct Prompt {
  Rendering rendering;  ///< it also fails if the template leaves out a part of a message
  Strings shown_tools;
};

/// `source` is the text of the template. With `continues`, the prompt ends at the last message's last word.
Prompt write_prompt(std::string_view source, const Messages& messages, const Json::Items& tools,
                    bool continues, const Render& render);

}  // namespace vdcores::reply

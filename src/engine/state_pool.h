#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/page_pool.h"
#include "engine/runner.h"

namespace vdcores {

/// What one sequence holds of a `StatePool`, which alone changes it.
struct Holdings {
  /// Consecutive pages of the sequence in one pool.
  struct Pages {
    int first = 0;  ///< How many lie behind the window.
    std::vector<PageId> ids;

    [[nodiscard]] int end() const { return first + static_cast<int>(ids.size()); }
  };
  /// A position at which the sequence's blocks are copied for others to start from.
  struct Save {
    int position = 0;
    PageId copy = kNone;  ///< Set once a step is to make it.
  };

  std::vector<Pages> pages;  ///< For each pool.
  int published_pages = 0;
  PrefixId prefix{};  ///< Of the published pages.
  PageId copy_to_restore = kNone;
  std::vector<Save> saves;  ///< In order.
};

/// Gives sequences the state that their model declares, and shares it between equal prefixes.
///
/// The first pool has a page for every 16 positions of a sequence, and names its prefixes. Each window has a
/// pool of its own, where a sequence holds only the pages that it can still read. A block belongs to the
/// sequence's slot and is overwritten by each step, so a prefix has one only if a copy was saved at its end.
class StatePool {
 public:
  /// A sequence that is about to run.
  struct Newcomer {
    std::span<const Token> tokens;
    int reusable_tokens = 0;  ///< At most so many of the first may come from the cache.
    PrefixId empty_prefix{};
    std::string_view salt;
    bool shares = false;  ///< `publish` will be called for it.
  };
  struct Demand {
    Holdings* holdings;
    int end;
  };
  struct Usage {
    int total = 0, available = 0;
  };

  explicit StatePool(const RunnerLimits& limits);

  /// Whether a sequence can ever start from what another computed.
  [[nodiscard]] bool can_share() const { return !has_blocks_ || copies_.total() > 0; }
  /// The most tokens that a sequence can have with the pools to itself.
  [[nodiscard]] int64_t longest_sequence() const;
  /// Of the pools that have memory on the device.
  [[nodiscard]] Usage usage() const;
  [[nodiscard]] int64_t capacity_tokens() const;

  /// Takes the longest cached prefix and the pages for the other tokens, of a window only the first ones.
  /// Returns the prefix's length, or nothing if that would leave a pool with fewer than `spare` pages.
  std::optional<int> acquire(Holdings& holdings, const Newcomer& newcomer, int spare);
  void release(Holdings& holdings);

  /// Whether the sequence has the pages for the positions below `end`.
  [[nodiscard]] static bool covers(const Holdings& holdings, int end);
  /// Meets all the demands or none.
  bool grant(std::span<const Demand> demands);
  /// Takes pages for a step from `position` to `end` as far as that leaves `spare`. Returns where the step
  /// must end.
  int extend(Holdings& holdings, int position, int end, int spare);
  /// Sets the pages and block copies of a part whose position and rows are set. Once for each step.
  void assign(Holdings& holdings, StepSequence& part);

  /// The state of these tokens, the sequence's first, has been computed and may be shared.
  void publish(Holdings& holdings, std::string_view salt, std::span<const Token> tokens);
  /// Frees the pages that no token from `position` on can read.
  void trim(Holdings& holdings, int position);
  void forget_prefixes();

 private:
  struct Pool {
    int window;  // 0: none
    PagePool pages;
  };
  /// What the cache has for each page of a prompt.
  struct Cached {
    std::vector<PrefixId> prefixes;          // Before each page, and after the last.
    std::vector<std::vector<PageId>> pages;  // For each pool; `kNone` where one is gone.
    std::vector<PageId> copies;              // Of the blocks after each page, or `kNone`.
  };

  [[nodiscard]] Cached look_up(const Newcomer& newcomer) const;
  [[nodiscard]] int resumable_pages(const Cached& cached) const;
  [[nodiscard]] std::span<const Pool> pools_with_memory() const;
  void cover(Holdings& holdings, int end);

  std::vector<Pool> pools_;
  PagePool copies_;
  bool has_blocks_;
  bool first_pool_has_memory_;
};

}  // namespace vdcores

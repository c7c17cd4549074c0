#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <queue>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/runner.h"

namespace vdcores {

constexpr int pages_for(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

/// Stands for one adapter, one cache salt and one run of whole pages from position 0. An id is never given
/// out twice, so two prefixes with one id are equal token for token. The empty prefixes serve every salt.
enum class PrefixId : int64_t {};

inline constexpr PrefixId kBaseModelPrefix{0};

constexpr PrefixId empty_prefix_of(AdapterHandle adapter) { return PrefixId{-1 - adapter}; }

/// Counts the users of each KV page, and remembers what full pages hold so that requests can share them.
class PagePool {
 public:
  struct Match {
    std::vector<PageId> pages;
    PrefixId prefix{};
    int idle_pages = 0;  ///< Those of `pages` that `available` counts.
  };

  /// `pages` includes the reserved page 0.
  PagePool(int pages, int max_idle_pages);

  [[nodiscard]] int total() const { return total_; }
  [[nodiscard]] int available() const { return total_ - used_; }

  /// Takes the lowest page that holds nothing, or else the one that has been idle longest.
  PageId allocate();
  void retain(PageId page);
  /// Releases a sequence's pages. Its tail is evicted first, since a tail is useless without its head.
  void release(std::span<const PageId> pages);

  /// The longest run of cached pages that continues `prefix` with `tokens`.
  [[nodiscard]] Match match(PrefixId prefix, std::string_view salt, std::span<const Token> tokens) const;
  /// Records that a page in use holds the KV of `tokens` after `prefix`. Returns the longer prefix.
  PrefixId publish(PageId page, PrefixId prefix, std::string_view salt,
                   std::span<const Token, kPageTokens> tokens);
  void forget_prefixes();

 private:
  struct Key {
    Key(PrefixId before, std::string_view cache_salt, std::span<const Token, kPageTokens> page_tokens);
    bool operator==(const Key&) const = default;

    PrefixId prefix;
    std::string salt;  // Only of a first page: the id of a longer prefix implies it.
    std::array<Token, kPageTokens> tokens{};
  };
  struct KeyHash {
    size_t operator()(const Key& key) const;

    uint64_t seed;  // Prompts cannot be chosen to fall in one bucket.
  };
  struct Entry {
    PageId page;
    PrefixId prefix;
  };
  struct Page {
    int users = 0;
    const Key* key = nullptr;            // In `cache_`, when the page is published.
    std::list<PageId>::iterator idle{};  // In `idle_`, when it is published and has no users.
  };

  void evict(PageId page);

  int total_;
  int max_idle_pages_;
  int used_ = 0;
  int64_t last_prefix_ = 0;
  std::vector<Page> pages_;  // Grows as pages are first used.
  std::priority_queue<PageId, std::vector<PageId>, std::greater<>> empty_;
  std::list<PageId> idle_;  // The least recently used first.
  std::unordered_map<Key, Entry, KeyHash> cache_;
};

}  // namespace vdcores

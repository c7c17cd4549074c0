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

/// Stands for one adapter, one cache salt and one run of whole pages from position 0. An id is never given
/// out twice, so two prefixes with one id are equal token for token. The empty prefixes serve every salt.
enum class PrefixId : int64_t {};

inline constexpr PrefixId kBaseModelPrefix{0};

constexpr PrefixId empty_prefix_of(AdapterHandle adapter) { return PrefixId{-1 - adapter}; }

/// Counts the users of each KV page, and remembers what full pages hold so that requests can share them.
class PagePool {
 public:
  /// What a page holds.
  struct Key {
    Key(PrefixId before, std::string_view cache_salt, std::span<const Token, kPageTokens> page_tokens);
    bool operator==(const Key&) const = default;

    PrefixId prefix;
    std::string salt;  ///< Only of a first page: the id of a longer prefix implies it.
    std::array<Token, kPageTokens> tokens{};
  };
  struct Entry {
    PageId page = kNone;
    PrefixId prefix{};  ///< That ends with the page.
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

  /// Whether `available` counts this cached page.
  [[nodiscard]] bool is_idle(PageId page) const { return pages_[page].users == 0; }
  /// Its page is `kNone` if the cache has none.
  [[nodiscard]] Entry find(const Key& key) const;
  /// Records what a page in use holds. Returns the prefix that ends with it.
  PrefixId publish(PageId page, const Key& key);
  void forget_prefixes();

 private:
  struct KeyHash {
    size_t operator()(const Key& key) const;

    uint64_t seed;  // Prompts cannot be chosen to fall in one bucket.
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

#include "engine/page_pool.h"

#include <algorithm>
#include <cassert>
#include <random>
#include <utility>

namespace vdcores {

PagePool::Key::Key(PrefixId before, std::string_view cache_salt,
                   std::span<const Token, kPageTokens> page_tokens)
    : prefix(before), salt(before <= kBaseModelPrefix ? cache_salt : "") {
  std::copy(page_tokens.begin(), page_tokens.end(), tokens.begin());
}

size_t PagePool::KeyHash::operator()(const Key& key) const {
  uint64_t hash = seed;
  const auto mix = [&hash](uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15U;
    hash ^= hash >> 32;
  };
  mix(static_cast<uint64_t>(key.prefix));
  for (const char letter : key.salt) mix(static_cast<unsigned char>(letter));
  for (const Token token : key.tokens) mix(static_cast<uint64_t>(token));
  return hash;
}

PagePool::PagePool(int pages, int max_idle_pages)
    : total_(pages - 1),
      max_idle_pages_(max_idle_pages),
      pages_(1),
      cache_(0, KeyHash{std::random_device{}()}) {}

PageId PagePool::allocate() {
  assert(available() > 0);
  if (empty_.empty()) {
    const bool can_grow = std::ssize(pages_) <= total_;
    if (idle_.empty() || (can_grow && std::ssize(idle_) < max_idle_pages_)) {
      empty_.push(static_cast<PageId>(pages_.size()));
      pages_.emplace_back();
    } else {
      evict(idle_.front());
    }
  }
  const PageId page = empty_.top();
  empty_.pop();
  retain(page);
  return page;
}

void PagePool::retain(PageId page) {
  Page& state = pages_[page];
  if (state.users++ > 0) return;
  ++used_;
  if (state.key != nullptr) idle_.erase(state.idle);
}

void PagePool::release(std::span<const PageId> pages) {
  for (auto page = pages.rbegin(); page != pages.rend(); ++page) {
    Page& state = pages_[*page];
    assert(state.users > 0);
    if (--state.users > 0) continue;
    --used_;
    if (state.key != nullptr) {
      state.idle = idle_.insert(idle_.end(), *page);
    } else {
      empty_.push(*page);
    }
  }
}

PagePool::Entry PagePool::find(const Key& key) const {
  const auto found = cache_.find(key);
  return found == cache_.end() ? Entry{} : found->second;
}

PrefixId PagePool::publish(PageId page, const Key& key) {
  const auto [found, is_new] = cache_.try_emplace(key, Entry{page, PrefixId{++last_prefix_}});
  Entry& entry = found->second;
  if (!is_new) {
    // The same KV was computed twice. The newer copy stands for it, so that it ages with what follows it.
    const PageId older = std::exchange(entry.page, page);
    pages_[older].key = nullptr;
    if (pages_[older].users == 0) {
      idle_.erase(pages_[older].idle);
      empty_.push(older);
    }
  }
  pages_[page].key = &found->first;
  return entry.prefix;
}

void PagePool::forget_prefixes() {
  while (!idle_.empty()) evict(idle_.front());
  for (Page& page : pages_) page.key = nullptr;
  cache_.clear();
}

void PagePool::evict(PageId page) {
  Page& state = pages_[page];
  idle_.erase(state.idle);
  cache_.erase(cache_.find(*std::exchange(state.key, nullptr)));
  empty_.push(page);
}

}  // namespace vdcores

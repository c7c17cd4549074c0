#include "engine/state_pool.h"

#include <algorithm>
#include <utility>

namespace vdcores {
namespace {

// Where the first pool has no memory on the device, only this bounds the host's record of old prefixes.
constexpr int kMostIdleNames = 1 << 17;
// A chat's prompt may end with the start of the model's thinking, which the next turn's prompt leaves out.
constexpr int kPassingTokens = 8;

std::span<const Token, kPageTokens> page_of(std::span<const Token> tokens, int page) {
  return tokens.subspan(static_cast<size_t>(page) * kPageTokens).first<kPageTokens>();
}

}  // namespace

StatePool::StatePool(const RunnerLimits& limits)
    : copies_(limits.block_copies + 1, limits.block_copies),
      has_blocks_(limits.has_blocks),
      first_pool_has_memory_(limits.keeps_every_position) {
  pools_.reserve(1 + limits.windows.size());  // A pool that holds pages cannot be copied.
  pools_.push_back({0, {limits.pages, first_pool_has_memory_ ? limits.max_idle_pages : kMostIdleNames}});
  for (const auto& [window, pages] : limits.windows)
    pools_.push_back({window, {pages, limits.max_idle_pages}});
}

int64_t StatePool::longest_sequence() const {
  int64_t longest = INT64_MAX;
  for (const auto& [window, pages] : pools_)
    if (window == 0 || pages.total() < pages_in_window(window))
      longest = std::min(longest, int64_t{pages.total()} * kPageTokens);
  return longest;
}

std::span<const StatePool::Pool> StatePool::pools_with_memory() const {
  return std::span(pools_).subspan(first_pool_has_memory_ || pools_.size() == 1 ? 0 : 1);
}

StatePool::Usage StatePool::usage() const {
  Usage usage;
  for (const Pool& pool : pools_with_memory()) {
    usage.total += pool.pages.total();
    usage.available += pool.pages.available();
  }
  return usage;
}

int64_t StatePool::capacity_tokens() const {
  int pages = 0;
  for (const Pool& pool : pools_with_memory()) pages = std::max(pages, pool.pages.total());
  return int64_t{pages} * kPageTokens;
}

StatePool::Cached StatePool::look_up(const Newcomer& newcomer) const {
  Cached cached{.prefixes = {newcomer.empty_prefix},
                .pages = std::vector<std::vector<PageId>>(pools_.size())};
  for (int page = 0; page < newcomer.reusable_tokens / kPageTokens; ++page) {
    const PagePool::Key key(cached.prefixes.back(), newcomer.salt, page_of(newcomer.tokens, page));
    const PagePool::Entry entry = pools_.front().pages.find(key);
    if (entry.page == kNone) break;
    cached.prefixes.push_back(entry.prefix);
    cached.pages.front().push_back(entry.page);
    for (size_t pool = 1; pool < pools_.size(); ++pool)
      cached.pages[pool].push_back(pools_[pool].pages.find(key).page);
    if (has_blocks_) cached.copies.push_back(copies_.find(key).page);
  }
  return cached;
}

// The next token needs the blocks, and in each pool the pages in its window.
int StatePool::resumable_pages(const Cached& cached) const {
  std::vector<int> last_gaps(pools_.size(), kNone);
  int resumable = 0;
  for (int page = 0; page < std::ssize(cached.pages.front()); ++page) {
    bool is_complete = !has_blocks_ || cached.copies[page] != kNone;
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
      if (cached.pages[pool][page] == kNone) last_gaps[pool] = page;
      is_complete &= last_gaps[pool] < first_page_in_window(pools_[pool].window, (page + 1) * kPageTokens);
    }
    if (is_complete) resumable = page + 1;
  }
  return resumable;
}

std::optional<int> StatePool::acquire(Holdings& holdings, const Newcomer& newcomer, int spare) {
  const Cached cached = look_up(newcomer);
  const int shared = resumable_pages(cached), start = shared * kPageTokens;
  const int length = static_cast<int>(newcomer.tokens.size());
  const auto end_in = [&](const Pool& pool) {
    return pages_for(pool.window == 0 ? length : std::min(length, std::max(start + 1, pool.window)));
  };

  std::vector<Holdings::Pages> taken;
  for (size_t index = 0; const Pool& pool : pools_) {
    const int first = first_page_in_window(pool.window, start);
    const std::vector<PageId>& found = cached.pages[index++];
    const auto& ids =
        taken.emplace_back(Holdings::Pages{first, {found.begin() + first, found.begin() + shared}}).ids;
    const auto idle = std::ranges::count_if(ids, [&](PageId page) { return pool.pages.is_idle(page); });
    if (end_in(pool) - shared + idle + spare > pool.pages.available()) return std::nullopt;
  }

  holdings = {.pages = std::move(taken), .published_pages = shared, .prefix = cached.prefixes[shared]};
  for (size_t index = 0; Pool& pool : pools_) {
    Holdings::Pages& held = holdings.pages[index++];
    for (const PageId page : held.ids) pool.pages.retain(page);
    while (held.end() < end_in(pool)) held.ids.push_back(pool.pages.allocate());
  }
  if (has_blocks_ && shared > 0) copies_.retain(holdings.copy_to_restore = cached.copies[shared - 1]);
  // Later sequences are likely to part from this one where it parted from an earlier one, or near its end.
  const int matched = static_cast<int>(cached.pages.front().size()) * kPageTokens;
  const int last_page_end = (length - kPassingTokens) / kPageTokens * kPageTokens;
  if (has_blocks_ && newcomer.shares) {
    if (start < matched && matched < last_page_end) holdings.saves.push_back({matched});
    if (start < last_page_end) holdings.saves.push_back({last_page_end});
  }
  return start;
}

void StatePool::release(Holdings& holdings) {
  for (size_t pool = 0; pool < holdings.pages.size(); ++pool)
    pools_[pool].pages.release(holdings.pages[pool].ids);
  if (holdings.copy_to_restore != kNone) copies_.release({&holdings.copy_to_restore, 1});
  for (const Holdings::Save& save : holdings.saves)
    if (save.copy != kNone) copies_.release({&save.copy, 1});
  holdings = {};
}

bool StatePool::covers(const Holdings& holdings, int end) {
  return std::ranges::all_of(holdings.pages, [&](const auto& held) { return held.end() >= pages_for(end); });
}

void StatePool::cover(Holdings& holdings, int end) {
  for (size_t pool = 0; pool < pools_.size(); ++pool)
    for (Holdings::Pages& held = holdings.pages[pool]; held.end() < pages_for(end);)
      held.ids.push_back(pools_[pool].pages.allocate());
}

bool StatePool::grant(std::span<const Demand> demands) {
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    int missing = 0;
    for (const auto& [holdings, end] : demands)
      missing += std::max(0, pages_for(end) - holdings->pages[pool].end());
    if (missing > pools_[pool].pages.available()) return false;
  }
  for (const auto& [holdings, end] : demands) cover(*holdings, end);
  return true;
}

int StatePool::extend(Holdings& holdings, int position, int end, int spare) {
  for (const Holdings::Save& save : holdings.saves)
    if (save.position > position) end = std::min(end, save.position);
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    const int64_t pages = holdings.pages[pool].end() + std::max(0, pools_[pool].pages.available() - spare);
    end = static_cast<int>(std::min<int64_t>(end, pages * kPageTokens));
  }
  cover(holdings, end);
  return end;
}

void StatePool::assign(Holdings& holdings, StepSequence& part) {
  const int end = part.end();
  const auto pages_in = [&](size_t pool) {
    const Holdings::Pages& held = holdings.pages[pool];
    const int first = first_page_in_window(pools_[pool].window, part.position);
    return std::span(held.ids).subspan(first - held.first, pages_for(end) - first);
  };
  part.pages = pages_in(0);
  for (size_t pool = 1; pool < pools_.size(); ++pool) part.window_pages.push_back(pages_in(pool));

  // Copies are made in the order of the steps, so whoever takes this one next overwrites it later.
  part.copy_to_restore = std::exchange(holdings.copy_to_restore, kNone);
  if (part.copy_to_restore != kNone) copies_.release({&part.copy_to_restore, 1});
  for (Holdings::Save& save : holdings.saves)
    if (save.position == end && copies_.available() > 0) part.copy_to_save = save.copy = copies_.allocate();
}

void StatePool::publish(Holdings& holdings, std::string_view salt, std::span<const Token> tokens) {
  for (int& page = holdings.published_pages; page < std::ssize(tokens) / kPageTokens; ++page) {
    const PagePool::Key key(holdings.prefix, salt, page_of(tokens, page));
    holdings.prefix = pools_.front().pages.publish(holdings.pages.front().ids[page], key);
    for (size_t pool = 1; pool < pools_.size(); ++pool)
      pools_[pool].pages.publish(holdings.pages[pool].ids[page - holdings.pages[pool].first], key);
    for (Holdings::Save& save : holdings.saves) {
      if (save.copy == kNone || save.position != (page + 1) * kPageTokens) continue;
      const PageId copy = std::exchange(save.copy, kNone);
      copies_.publish(copy, key);
      copies_.release({&copy, 1});
    }
  }
}

void StatePool::trim(Holdings& holdings, int position) {
  for (size_t pool = 1; pool < pools_.size(); ++pool) {
    Holdings::Pages& held = holdings.pages[pool];
    const int behind = first_page_in_window(pools_[pool].window, position) - held.first;
    // One at a time, so that the earliest is evicted first: the prefixes that end later are worth more.
    for (const PageId& page : std::span(held.ids).first(behind)) pools_[pool].pages.release({&page, 1});
    held.ids.erase(held.ids.begin(), held.ids.begin() + behind);
    held.first += behind;
  }
}

void StatePool::forget_prefixes() {
  for (Pool& pool : pools_) pool.pages.forget_prefixes();
  copies_.forget_prefixes();
}

}  // namespace vdcores

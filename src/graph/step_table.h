#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "isa/terms.h"

namespace vdcores {

/// Where a record at word `record` has the member whose `offsetof` is `member`.
constexpr int word_of(int record, size_t member) {
  return record + static_cast<int>(member / sizeof(int32_t));
}

/// Gives out the places in a step table that a program names. They come first in the table.
class TableLayout {
 public:
  int reserve(int words) { return std::exchange(words_, words_ + words); }
  int words() const { return words_; }

 private:
  int words_ = 0;
};

/// All that changes between the runs of one program.
class StepTable {
 public:
  /// Starts again, with every list empty and every other fixed word zero.
  void reset(const TableLayout& layout) { words_.assign(layout.words(), 0); }

  template <class Record>
  void set(int offset, const Record& record) {
    std::memcpy(&words_[offset], &record, sizeof record);
  }

  /// Adds records at the end, and returns their offset.
  template <class Record>
  int append(std::span<const Record> records) {
    const size_t offset = words_.size();
    words_.resize(offset + records.size_bytes() / sizeof(int32_t));
    if (!records.empty()) std::memcpy(&words_[offset], records.data(), records.size_bytes());
    return static_cast<int>(offset);
  }

  template <class Record>
  void set_list(int head, std::span<const Record> records) {
    set(head, ListHead{append(records), static_cast<int32_t>(records.size())});
  }

  std::span<const int32_t> words() const { return words_; }

 private:
  std::vector<int32_t> words_;
};

}  // namespace vdcores

// How values are stored in one place to which an output goes. See `OutputPort` in ports.h.
#pragma once

#include <atomic>
#include <cstddef>

#include "base/layout.h"
#include "base/math.h"
#include "base/octet.h"
#include "isa/encoding.h"

#ifdef __CUDACC__
#include "runtime/cuda/ptx/ptx.h"
#endif

namespace vdcores {

/// The addresses of one run on one core.
struct Bases {
  std::byte* of[code::kBases];
  std::ptrdiff_t to_next_polled;  // from this run's polled arena to the next run's
};

/// Where two neighbours go in one copy of an output.
class Target {
 public:
  Target() = default;
  VD_DEVICE Target(std::byte* to, std::ptrdiff_t to_next, bool is_bf16)
      : to_(to), to_next_(to_next), is_bf16_(is_bf16) {}

  VD_DEVICE void put(Pair values) const {
    if (to_next_ != 0) {
      // No NaN that is stored may look unwritten.
      publish(0, is_bf16_ ? pack_pair(values.first, values.second)
                          : lesser(bit_cast<uint32_t>(values.first), kUnwritten - 1));
      if (!is_bf16_) publish(1, lesser(bit_cast<uint32_t>(values.second), kUnwritten - 1));
    } else if (is_bf16_) {
      store_pair(reinterpret_cast<bf16*>(to_), values.first, values.second);
    } else {
      *reinterpret_cast<Pair*>(to_) = values;
    }
  }

  /// A lone element, which a polled buffer never has.
  template <class T>
  VD_DEVICE void put_one(T value) const {
    if (is_bf16_) {
      *reinterpret_cast<bf16*>(to_) = bf16(static_cast<float>(value));
    } else {
      *reinterpret_cast<T*>(to_) = value;
    }
  }

 private:
  VD_DEVICE void publish(int index, uint32_t word) const {
    uint32_t* target = reinterpret_cast<uint32_t*>(to_) + index;
#ifdef __CUDACC__
    ptx::store_relaxed(target, word);
#else
    std::atomic_ref(*target).store(word, std::memory_order_release);
#endif
    reinterpret_cast<uint32_t*>(to_ + to_next_)[index] = kUnwritten;
  }

  std::byte* to_ = nullptr;
  std::ptrdiff_t to_next_ = 0;  // unless polled
  bool is_bf16_ = false;
};

/// Stores whole units of 16 bytes, at a few instructions each. Rows and units count from its own first.
class UnitWriter {
 public:
  UnitWriter() = default;
  /// `top` is where its first unit would be in the tensor's row 0.
  VD_DEVICE UnitWriter(std::byte* top, uint32_t pitch, uint32_t row, int group_shift, bool is_bf16)
      : data_(top + size_t{row} * kUnitBytes),
        gap_(pitch - (kUnitBytes << group_shift)),
        row_(row),
        group_shift_(group_shift),
        is_bf16_(is_bf16) {}

  /// Values that are of the tensor's type already.
  template <class Unit>
  VD_DEVICE void put(uint32_t row, uint32_t unit, const Unit& values) const {
    static_assert(sizeof values == kUnitBytes);
    *at<Unit>(row, unit) = values;
  }

  VD_DEVICE void put_octet(uint32_t row, uint32_t octet, const Octet& values) const {
    if (is_bf16_) return store_octet(at<bf16>(row, octet), values);
    store_octet(at<float>(row, 2 * octet), at<float>(row, 2 * octet + 1), values);
  }

 private:
  template <class T>
  VD_DEVICE T* at(uint32_t row, uint32_t unit) const {
    return reinterpret_cast<T*>(data_ + uint64_t{gap_} * ((row_ + row) >> group_shift_) +
                                (row + (unit << group_shift_)) * uint64_t{kUnitBytes});
  }

  std::byte* data_ = nullptr;
  uint32_t gap_ = 0;  // from a unit in the last row of a group to that in the first row of the next
  uint32_t row_ = 0;
  int group_shift_ = 0;
  bool is_bf16_ = false;
};

/// Writes to one of the places to which an output goes.
class Writer {
 public:
  Writer() = default;
  VD_DEVICE Writer(const code::Store& store, const Bases& bases)
      : data_(
            reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(bases.of[store.base]) + store.address)),
        to_next_(store.base == code::kPolled ? bases.to_next_polled : 0),
        pitch_(store.pitch),
        row_(store.row),
        col_(store.col),
        group_shift_(store.group_shift),
        is_bf16_(store.dtype == DType::kBf16) {}

  VD_DEVICE Target target(int row, int col) const { return {at(row, col), to_next_, is_bf16_}; }
  /// An even column and the next.
  VD_DEVICE void put_pair(int row, int col, Pair values) const { target(row, col).put(values); }
  template <class T>
  VD_DEVICE void put_one(int row, int col, T value) const {
    target(row, col).put_one(value);
  }

  /// Two elements of a bf16 tensor that hold bits of the handler's own. It must not be polled.
  VD_DEVICE void put_bits(int row, int col, uint32_t word) const {
    *reinterpret_cast<uint32_t*>(at(row, col)) = word;
  }

  /// A writer for `col` and every eighth column after it, which it numbers 0, 8 and so on. A series of stores
  /// through it takes a third of the instructions.
  VD_DEVICE Writer from(int col) const {
    Writer moved = *this;
    moved.data_ = at(-row_, col);
    moved.col_ = 0;
    return moved;
  }

  /// A writer whose first element is this one's at an even `col`.
  VD_DEVICE Writer moved_to(int row, int col) const {
    Writer moved = *this;
    moved.row_ += row, moved.col_ += col;
    return moved;
  }

  /// Calls `put(writer)`, apart for the writers whose type the compiler then knows, and that they are not
  /// polled. That triples the code, and takes the branches out of a long series of stores.
  template <class Put>
  VD_DEVICE void specialized(Put put) const {
    if (to_next_ != 0) return put(*this);
    Writer plain = *this;
    plain.to_next_ = 0;
    if (is_bf16_) {
      plain.is_bf16_ = true;
      put(plain);
    } else {
      plain.is_bf16_ = false;
      put(plain);
    }
  }

  VD_DEVICE bool is_bf16() const { return is_bf16_; }
  /// Whether an output of so many columns can be stored by `units_from`.
  VD_DEVICE bool takes_units(int cols) const {
    return to_next_ == 0 && ((col_ | cols) & (is_bf16_ ? 7 : 3)) == 0;
  }
  /// `col` begins a unit.
  VD_DEVICE UnitWriter units_from(int row, int col) const {
    return {at(-row_, col), pitch_, static_cast<uint32_t>(row_ + row), group_shift_, is_bf16_};
  }

  /// For the CPU: `count` values of a row, from an even column on.
  void put_run(int row, int col, const float* values, int count) const;

  /// The first `count` of eight columns, from a multiple of eight on.
  VD_DEVICE void put_octet(int row, int col, const Octet& values, int count) const {
    if (count >= Octet::kSize && to_next_ == 0 && col_ % Octet::kSize == 0) {
      std::byte* to = at(row, col);
      if (is_bf16_) return store_octet(reinterpret_cast<bf16*>(to), values);
      return store_octet(reinterpret_cast<float*>(to),
                         reinterpret_cast<float*>(to + (kUnitBytes << group_shift_)), values);
    }
    Octet rest = values;
    VD_NO_UNROLL
    for (int done = 0; done < lesser(count, Octet::kSize); done += 2) {
      const Target to = target(row, col + done);
      done + 1 < count ? to.put(rest.pairs[0]) : to.put_one(rest.pairs[0].first);
      rest = {rest.pairs[1], rest.pairs[2], rest.pairs[3]};
    }
  }

 private:
  friend struct LocalTableSink;

  VD_DEVICE std::byte* at(int row, int col) const {
    const auto down = static_cast<uint32_t>(row_ + row), across = static_cast<uint32_t>(col_ + col)
                                                                  << (is_bf16_ ? 1 : 2);
    return data_ + byte_offset(down, across, group_shift_, uint64_t{pitch_});
  }

  std::byte* data_ = nullptr;
  std::ptrdiff_t to_next_ = 0;  // unless polled
  uint32_t pitch_ = 0;
  int row_ = 0, col_ = 0, group_shift_ = 0;
  bool is_bf16_ = false;
};

}  // namespace vdcores

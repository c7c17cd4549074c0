// What a handler sees of memory. It knows no global address, core number, link or predecessor.
//
// A handler is a struct with `kName`, `Args`, perhaps `kVariant`, and
//
//   template <class Core> VD_HANDLER void run(Core& core, const Args& args, inputs..., outputs...);
//
// Every thread of the compute core runs it, each with its own variables; on the CPU there is one
// thread. A `Core` has:
//
//   each(n, f), each(rows, cols, f)   deal a loop over the threads
//   sum(x), max(x)                    combine a float of every thread, and give all the result
//   sync()                            makes writes to scratch visible to all threads
//   each_team(n, f(team, i))          deals items to warps; a team has `each`, `sum` and `max`
//   leads()                           is true in one thread
//   add(counter, n)                   adds atomically to a word of scratch
//   scratch<T>()                      memory that lasts for one task
//
// A `Stream<T, Core>` has `has_next()` and `next()`, which shows every thread the next tile of the
// range until it is called again. A range that is gathered by a list is a series of runs, and
// `next_run()` opens each. Whatever a handler leaves unread is skipped for it.
#pragma once

#include <atomic>
#include <cstddef>

#include "base/layout.h"
#include "base/math.h"
#include "isa/encoding.h"

#ifdef __CUDACC__
#include "runtime/cuda/ptx/ptx.h"
#endif

namespace vdcores {

/// A matrix that a handler may read.
template <class T>
struct Tile {
  const std::byte* data = nullptr;
  int rows = 0;
  int cols = 0;
  int pitch = 0;
  int group_shift = 0;
  int first_row = 0;  // where it lies in its port's range
  int first_col = 0;

  VD_SHARED const T* at(int row, int col) const {
    return reinterpret_cast<const T*>(data + byte_offset(row, col * int{sizeof(T)}, group_shift, pitch));
  }
  VD_DEVICE T operator()(int row, int col) const { return *at(row, col); }
  /// An even column and the next.
  VD_DEVICE Pair pair(int row, int col) const { return load_pair(at(row, col)); }
};

/// An input that has arrived whole when the handler starts.
template <class T>
struct Held : Tile<T> {
  using Element = T;
  static constexpr PortKind kKind = PortKind::kHeld;

  /// False where the graph left the port empty.
  VD_DEVICE explicit operator bool() const { return this->rows > 0; }
  /// The elements of a single row.
  VD_DEVICE const T* values() const { return reinterpret_cast<const T*>(this->data); }
};

template <class T, class Core>
using Stream = typename Core::template Stream<T>;

/// Entries of the step table.
template <class T>
struct Records {
  using Element = T;
  static constexpr PortKind kKind = PortKind::kRecords;

  const T* data = nullptr;
  int size = 0;

  VD_DEVICE const T& operator[](int index) const { return data[index]; }
  VD_DEVICE const T* begin() const { return data; }
  VD_DEVICE const T* end() const { return data + size; }
};

/// The addresses of one run on one core.
struct Bases {
  std::byte* of[code::kBases];
  std::ptrdiff_t to_next_polled;  // from this run's polled arena to the next run's
};

/// Writes to one of the places to which an output goes.
class Writer {
 public:
  VD_DEVICE Writer(const code::Store& store, const Bases& bases)
      : data_(
            reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(bases.of[store.base]) + store.address)),
        to_next_(store.base == code::kPolled ? bases.to_next_polled : 0),
        pitch_(store.pitch),
        row_(store.row),
        col_(store.col),
        group_shift_(store.group_shift),
        is_bf16_(store.dtype == DType::kBf16) {}

  /// An even column and the next.
  VD_DEVICE void put_pair(int row, int col, Pair values) const {
    std::byte* to = at(row, col);
    if (is_bf16_) {
      put_word(to, pack_pair(values.first, values.second));
    } else if (to_next_ == 0) {
      *reinterpret_cast<Pair*>(to) = values;
    } else {
      put_word(to, lesser(bit_cast<uint32_t>(values.first), kUnwritten - 1));
      put_word(to + sizeof(float), lesser(bit_cast<uint32_t>(values.second), kUnwritten - 1));
    }
  }

  /// A lone element, which a polled buffer never has.
  template <class T>
  VD_DEVICE void put_one(int row, int col, T value) const {
    if (is_bf16_) {
      *reinterpret_cast<bf16*>(at(row, col)) = bf16(static_cast<float>(value));
    } else {
      *reinterpret_cast<T*>(at(row, col)) = value;
    }
  }

 private:
  VD_DEVICE std::byte* at(int row, int col) const {
    return data_ + byte_offset(row_ + row, (col_ + col) * (is_bf16_ ? 2 : 4), group_shift_, uint64_t{pitch_});
  }

  VD_DEVICE void put_word(std::byte* to, uint32_t word) const {
    auto* target = reinterpret_cast<uint32_t*>(to);
    if (to_next_ == 0) {
      *target = word;
      return;
    }
#ifdef __CUDA_ARCH__
    ptx::store_relaxed(target, word);
#else
    std::atomic_ref(*target).store(word, std::memory_order_release);
#endif
    *reinterpret_cast<uint32_t*>(to + to_next_) = kUnwritten;
  }

  std::byte* data_;
  std::ptrdiff_t to_next_;  // 0 unless polled
  uint32_t pitch_;
  int row_, col_, group_shift_;
  bool is_bf16_;
};

/// What every output has: its shape, and a `Writer` for each place to which it goes.
class OutputPort {
 public:
  VD_DEVICE OutputPort(const code::Task& task, int port, const Bases& bases)
      : output_(task.outputs[port]), stores_(task.stores), bases_(bases) {}

  VD_DEVICE int rows() const { return output_.rows; }
  VD_DEVICE int cols() const { return output_.cols; }

  /// Calls `put(writer)` once for each place.
  template <class Put>
  VD_DEVICE void write(Put put) const {
    const code::Store* store = stores_ + output_.first_store;
    VD_NO_UNROLL
    for (const code::Store* end = store + output_.stores; store != end; ++store) put(Writer(*store, bases_));
  }

 private:
  const code::Output& output_;
  const code::Store* stores_;
  const Bases& bases_;
};

/// An output of real numbers. It hides their address, layout, type and link. A handler writes each
/// element of its range once.
struct Sink : OutputPort {
  using OutputPort::OutputPort;

  VD_DEVICE void put_pair(int row, int col, Pair values) const {
    write([&](const Writer& writer) { writer.put_pair(row, col, values); });
  }

  /// Writes `pair_at(row, col)` to every even column of `region` and its neighbour. The function may
  /// be called more than once for a pair, and its second value is ignored past the last column.
  template <class Core, class PairAt>
  VD_DEVICE void fill(Core& core, Region region, PairAt pair_at) const {
    write([&](const Writer& writer) {
      core.each(region.rows.size, (region.cols.size + 1) / 2, [&](int row, int pair) {
        const int col = 2 * pair;
        const Pair values = pair_at(row, col);
        if (col + 1 < region.cols.size) {
          writer.put_pair(region.rows.begin + row, region.cols.begin + col, values);
        } else {
          writer.put_one(region.rows.begin + row, region.cols.begin + col, values.first);
        }
      });
    });
  }

  template <class Core, class PairAt>
  VD_DEVICE void fill(Core& core, PairAt pair_at) const {
    fill(core, {{0, rows()}, {0, cols()}}, pair_at);
  }

  /// Fills the part that corresponds to a tile of a stream.
  template <class Core, class T, class PairAt>
  VD_DEVICE void fill(Core& core, const Tile<T>& tile, PairAt pair_at) const {
    fill(core, {{tile.first_row, tile.rows}, {tile.first_col, tile.cols}}, pair_at);
  }
};

/// An output of 32-bit integers.
struct IndexSink : OutputPort {
  using OutputPort::OutputPort;

  VD_DEVICE void put(int row, int col, int32_t value) const {
    write([&](const Writer& writer) { writer.put_one(row, col, value); });
  }
};

}  // namespace vdcores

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
// range until it is called again, or until `release_tile()`. A range that is gathered by a list is a
// series of runs, and `next_run()` opens each. Whatever a handler leaves unread is skipped for it.
//
// If the list is in the task's `LocalTable`, the port is `Streams<T, Core>`, whose `next()` returns a
// `Stream` for each run. Each must have ended before the next begins.
#pragma once

#include <cstddef>

#include "base/layout.h"
#include "base/math.h"
#include "base/octet.h"
#include "isa/encoding.h"
#include "isa/writer.h"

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
  VD_SHARED T operator()(int row, int col) const { return *at(row, col); }
  /// An even column and the next.
  VD_SHARED Pair pair(int row, int col) const { return load_pair(at(row, col)); }
  /// Eight columns from a multiple of eight on. Those past the last are not meaningful.
  VD_DEVICE Octet octet(int row, int col) const {
    if constexpr (sizeof(T) == 2) {
      return load_octet(at(row, col));
    } else {
      return load_octet(at(row, col), at(row, col + 4 < cols ? col + 4 : col));
    }
  }
  /// One row, as a tile of its own.
  VD_DEVICE Tile row(int index) const {
    return {reinterpret_cast<const std::byte*>(at(index, 0)), 1, cols, pitch, group_shift};
  }
  VD_DEVICE Region region() const { return {{first_row, rows}, {first_col, cols}}; }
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
template <class T, class Core>
using Streams = typename Core::template Streams<T>;

/// A stream that no list gathers, and whose range is `on` this flow. Knowing both saves every task some
/// branches, and the registers for a list.
template <class Core, Flow On>
struct PlainStream : Stream<bf16, Core> {
  VD_DEVICE PlainStream(Core& core, const code::Input& input)
    requires(Core::kIsGpu)
      : Stream<bf16, Core>(core, input, On) {}
  VD_DEVICE PlainStream(Core& core, const code::Input& input) : Stream<bf16, Core>(core, input) {}
};

/// A stream that neighbouring cores often have in common. Where they do, the compiler may pair its loads.
template <class T, class Core>
struct PairedStream : Stream<T, Core> {
  static constexpr bool kMayBePaired = true;

  VD_DEVICE PairedStream(Core& core, const code::Input& input) : Stream<T, Core>(core, input) {
    if constexpr (Core::kIsGpu)
      if (input.is_paired) this->skip_to_first_slot();
  }
};

/// A stream that follows the task's others through their ring. The handler opens it once, when those have
/// been closed.
template <class T, class Core>
class LaterStream {
 public:
  using Element = T;
  static constexpr PortKind kKind = PortKind::kStream;
  static constexpr bool kComesLater = true;

  VD_DEVICE LaterStream(Core& core, const code::Input& input) : core_(core), input_(input) {}
  VD_DEVICE Stream<T, Core> open() const { return core_.template open_later<T>(input_); }

 private:
  Core& core_;
  const code::Input& input_;
};

/// A held input that need not have arrived when the handler starts. The handler opens it once.
template <class T, class Core>
class LaterHeld {
 public:
  using Element = T;
  static constexpr PortKind kKind = PortKind::kHeld;

  VD_DEVICE LaterHeld(Core& core, const code::Input& input) : core_(core), input_(input) {}
  VD_DEVICE Held<T> open() const { return {core_.template held<T>(input_)}; }

 private:
  Core& core_;
  const code::Input& input_;
};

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

/// One row of words that an earlier task of this core has written. The task's gathers may follow it instead
/// of the step table, so a core can decide what it loads without a trip through global memory.
struct LocalTable : Tile<int32_t> {
  using Element = int32_t;
  static constexpr PortKind kKind = PortKind::kHeld;

  VD_DEVICE const int32_t* words() const { return reinterpret_cast<const int32_t*>(data); }
  /// The records behind the `ListHead` at word `head`.
  template <class T>
  VD_DEVICE Records<T> list(int head) const {
    return {reinterpret_cast<const T*>(words() + words()[head]), words()[head + 1]};
  }
};

/// What every output has: its shape, and a `Writer` for each place to which it goes.
class OutputPort {
 public:
  VD_DEVICE OutputPort(const code::Task& task, int port, const Bases& bases)
      : output_(task.outputs[port]), stores_(task.stores), bases_(bases) {}

  VD_DEVICE int rows() const { return output_.rows; }
  VD_DEVICE int cols() const { return output_.cols; }
  VD_DEVICE int places() const { return output_.stores; }
  VD_DEVICE Writer writer(int place) const { return {stores_[output_.first_store + place], bases_}; }

  /// Calls `put(writer)` once for each place, from number `first` on.
  template <class Put>
  VD_DEVICE void write(Put put, int first = 0) const {
    VD_NO_UNROLL
    for (int place = first; place < output_.stores; ++place) put(writer(place));
  }

  /// Saves a handler that calls `write` many times from looking up the first place each time.
  class Open {
   public:
    VD_DEVICE explicit Open(const OutputPort& port)
        : port_(port), places_(port.output_.stores), first_(places_ > 0 ? port.writer(0) : Writer()) {}

    template <class Put>
    VD_DEVICE void write(Put put) const {
      Writer writer = first_;
      VD_NO_UNROLL
      for (int place = 0; place < places_;) {
        put(writer);
        if (++place < places_) writer = port_.writer(place);
      }
    }

   private:
    const OutputPort& port_;
    int places_;
    Writer first_;
  };

 protected:
  VD_DEVICE bool is_read() const { return output_.stores > 0; }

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

  /// A pair's first place, worked out before its values are known so that they leave sooner.
  VD_DEVICE Target aim(int row, int col) const { return is_read() ? writer(0).target(row, col) : Target{}; }

  VD_DEVICE void put_pair(const Target& aim, int row, int col, Pair values) const {
    if (is_read()) aim.put(values);
    write([&](const Writer& other) { other.put_pair(row, col, values); }, 1);
  }

  /// Writes `octet_at(row, col)` to every eighth column of `region` and the seven after it. It does the
  /// work of `fill` in a quarter of the instructions.
  template <class Core, class OctetAt>
  VD_DEVICE void fill_by_octets(Core& core, Region region, OctetAt octet_at) const {
    const Open open(*this);
    core.each(region.rows.size, ceil_div(region.cols.size, Octet::kSize), [&](int row, int octet) {
      const int col = Octet::kSize * octet;
      const Octet values = octet_at(row, col);
      open.write([&](const Writer& to) {
        to.put_octet(region.rows.begin + row, region.cols.begin + col, values, region.cols.size - col);
      });
    });
  }

  /// Writes `pair_at(row, col)` to every even column of `region` and its neighbour. The function may
  /// be called more than once for a pair, and its second value is ignored past the last column.
  template <class Core, class PairAt>
  VD_DEVICE void fill(Core& core, Region region, PairAt pair_at) const {
    if constexpr (!Core::kIsGpu) return core.fill(*this, region, pair_at);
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
    fill(core, tile.region(), pair_at);
  }
};

/// An output of 32-bit integers.
struct IndexSink : OutputPort {
  using OutputPort::OutputPort;

  VD_DEVICE void put(int row, int col, int32_t value) const {
    write([&](const Writer& writer) { writer.put_one(row, col, value); });
  }
};

/// An output that only `LocalTable`s read. It so has one place, in this core's shared memory.
struct LocalTableSink : OutputPort {
  using OutputPort::OutputPort;

  VD_DEVICE int32_t* words() const { return reinterpret_cast<int32_t*>(writer(0).at(0, 0)); }
};

}  // namespace vdcores

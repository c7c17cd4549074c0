// The compute core of the CPU runtime: one thread, for which a slot is a view of the tensor.
#pragma once

#include <cstring>
#include <vector>

#include "runtime/invoke.h"

namespace vdcores::cpu {

/// See isa/ports.h.
class Core {
 public:
  static constexpr bool kIsGpu = false;

  template <class T>
  class Stream;
  template <class T>
  class Streams;

  /// `memory` has `frame.shared_bytes` less the rings.
  Core(const Frame& frame, int index, std::byte* memory)
      : frame_(frame),
        streams_(frame.cores[index]),
        bases_(frame.bases),
        scratch_(memory + (frame.scratch_offset - frame.held_offset)) {
    bases_.of[code::kHeldMemory] = memory;
  }

  template <class F>
  static void each(int count, F f) {
    for (int i = 0; i < count; ++i) f(i);
  }
  template <class F>
  static void each(int rows, int cols, F f) {
    for (int row = 0; row < rows; ++row)
      for (int col = 0; col < cols; ++col) f(row, col);
  }
  template <class F>
  void each_team(int count, F f) {
    for (int i = 0; i < count; ++i) f(*this, i);
  }
  static float sum(float value) { return value; }
  static float max(float value) { return value; }
  static void sync() {}
  static bool leads() { return true; }
  static void add(uint32_t* counter, uint32_t amount) { *counter += amount; }
  template <class T>
  T* scratch() const {
    return reinterpret_cast<T*>(scratch_);
  }

  // For the runtime.

  /// `Sink::fill`, by way of a buffer that nothing can alias, which lets the compiler vectorize both sides.
  template <class PairAt>
  static void fill(const Sink& sink, Region region, PairAt pair_at) {
    constexpr int kRunCols = 256;
    float run[kRunCols];
    for (int row = 0; row < region.rows.size; ++row)
      for (int first = 0; first < region.cols.size; first += kRunCols) {
        const int count = lesser(kRunCols, region.cols.size - first);
        for (int pair = 0; pair < (count + 1) / 2; ++pair) {
          const Pair values = pair_at(row, first + 2 * pair);
          run[2 * pair] = values.first, run[2 * pair + 1] = values.second;
        }
        sink.write([&](const Writer& writer) {
          writer.put_run(region.rows.begin + row, region.cols.begin + first, run, count);
        });
      }
  }

  const Frame& frame() const { return frame_; }
  const Bases& bases() const { return bases_; }
  const code::Load& load_of(const code::Input& input) const {
    return frame_.loads[streams_.flows[static_cast<int>(input.flow)].first + input.load];
  }
  const int32_t* table_of(const code::Load& load) const {
    return vdcores::table_of(frame_, bases_.of[code::kHeldMemory], load);
  }

  template <class T>
  Stream<T> open_later(const code::Input& input) const {
    return {*this, input};
  }

  template <class T>
  Tile<T> held(const code::Input& input) const {
    std::byte* place = bases_.of[code::kHeldMemory] + input.offset;
    Tile<T> tile = packed_tile<T>(place, input.rows, input.cols, input.group_shift);
    if (input.barrier == code::kNoBarrier) return tile;
    const code::Load& load = load_of(input);
    const Run run = only_run(load);
    if (is_regular(load)) {
      tile.data = address(load, run, 0);
      tile.pitch = static_cast<int>(load.pitch);
      return tile;
    }
    for (int segment = 0; segment < run.count; ++segment)
      copy_segment(place + size_t{load.segment_bytes} * segment, load, run, segment);
    return tile;
  }

 private:
  /// Whether a load's segments are evenly spaced and each is contiguous.
  static bool is_regular(const code::Load& load) {
    return (load.flags & code::Load::kIndexed) == 0 && load.row_shift == 0;
  }

  const std::byte* address(const code::Load& load, const Run& run, int segment) const {
    const std::byte* found = segment_address(frame_, table_of(load), load, run, segment);
    return load.link == Link::kLocal ? bases_.of[code::kHeldMemory] + reinterpret_cast<uintptr_t>(found)
                                     : found;
  }

  void copy_segment(std::byte* to, const code::Load& load, const Run& run, int segment) const {
    const std::byte* from = address(load, run, segment);
    for (size_t byte = 0; byte < load.segment_bytes; byte += kUnitBytes)
      std::memcpy(to + byte, from + (byte << load.row_shift), kUnitBytes);
  }

  const Frame& frame_;
  const code::CoreIndex& streams_;
  Bases bases_;
  std::byte* scratch_;
};

template <class T>
class Core::Stream {
 public:
  using Element = T;
  static constexpr PortKind kKind = PortKind::kStream;

  Stream(const Core& core, const code::Input& input)
      : core_(core), input_(input), rows_(greater(input.rows, 0)) {
    if (input.rows < 0) runs_ = RunList(core.frame().table, input.offset, input.run_word);
    if (input.rows > 0) run_ = only_run(load());
  }
  /// Of one run of a local list.
  Stream(const Core& core, const code::Input& input, const Run& run)
      : core_(core), input_(input), run_(run), rows_(run.count << input.group_shift) {}

  int rows() const { return rows_; }
  int cols() const { return input_.cols; }

  void next_run() {
    run_ = runs_.pop(core_.frame().table, input_.record_words);
    row_ = col_ = 0;
    rows_ = run_.count << input_.group_shift;
  }

  void next_run(int /*chunks*/) { next_run(); }

  /// All of a run that is not indexed, at once.
  Tile<T> whole() const {
    return {core_.address(load(), run_, 0), rows_, cols(), static_cast<int>(load().pitch),
            input_.group_shift};
  }

  /// All of one row group of any run.
  Tile<T> whole(int group) const {
    return {core_.address(load(), run_, group), 1 << input_.group_shift, cols(),
            static_cast<int>(load().pitch), input_.group_shift};
  }

  bool has_next() const { return rows_ > 0 && col_ < cols(); }

  void release_tile() {}

  Tile<T> next() {
    // The segments of an indexed load lie apart, so each is a tile of its own.
    const int tile_rows = is_regular(load()) ? input_.chunk_rows : 1 << input_.group_shift;
    const int offset = byte_offset(0, col_ * int{sizeof(T)}, input_.group_shift, 0);
    const Tile<T> tile{segment(row_ >> input_.group_shift) + offset,
                       lesser(tile_rows, rows_ - row_),
                       lesser<int>(input_.chunk_cols, cols() - col_),
                       static_cast<int>(load().pitch),
                       input_.group_shift,
                       row_,
                       col_};
    row_ += tile_rows;
    if (row_ >= rows_) row_ = 0, col_ += input_.chunk_cols;
    return tile;
  }

 private:
  const code::Load& load() const { return core_.load_of(input_); }

  const std::byte* segment(int index) {
    if (load().row_shift == 0) return core_.address(load(), run_, index);
    picked_.resize(load().segment_bytes);
    core_.copy_segment(picked_.data(), load(), run_, index);
    return picked_.data();
  }

  const Core& core_;
  const code::Input& input_;
  RunList runs_;
  Run run_{};
  int rows_;
  int row_ = 0, col_ = 0;          // of the next tile
  std::vector<std::byte> picked_;  // a row that was picked out of its group
};

template <class T>
class Core::Streams {
 public:
  using Element = T;
  static constexpr PortKind kKind = PortKind::kStream;

  Streams(const Core& core, const code::Input& input)
      : core_(core),
        input_(input),
        table_(core.table_of(core.load_of(input))),
        runs_(table_, ~input.rows, input.run_word) {}

  Stream<T> next() { return {core_, input_, runs_.pop(table_, input_.record_words)}; }

 private:
  const Core& core_;
  const code::Input& input_;
  const int32_t* table_;
  RunList runs_;
};

}  // namespace vdcores::cpu

#pragma once

#include "isa/ports.h"
#include "ops/attention/fp8_cache.h"
#include "ops/attention/records.h"

namespace vdcores {

/// Prepares tokens' heads for attention. A KV head's slice of a row is its query heads, its key and its
/// value.
struct HeadRotator {
  const AttentionArgs& args;
  const Held<bf16>& q_gain;
  const Held<bf16>& k_gain;

  /// The turn of the columns `index` and `index + dim / 2` at a position.
  VD_DEVICE Rotation turn(const Held<float>& frequencies, int position, int index) const {
    const Rotation by = rotation(static_cast<float>(position) * frequencies.values()[index]);
    return {by.cos * args.rope_scale, by.sin * args.rope_scale};
  }

  /// Of head `index` of a slice, or null.
  VD_DEVICE const bf16* gain_of(int index) const {
    return !q_gain || index > args.group ? nullptr : index < args.group ? q_gain.values() : k_gain.values();
  }

  VD_DEVICE float norm_factor(float squares) const {
    return inverse_sqrt(multiply_add(squares, quotient(1, static_cast<float>(args.dim)), args.eps));
  }

  /// The same, by one thread, of the head that `at(col)` points into.
  template <class At>
  VD_DEVICE float norm_factor_in_order(At at) const {
    float squares = 0;
    VD_NO_UNROLL
    for (int col = 0; col < args.dim; col += 2 * Octet::kSize)
      squares += sum_of_squares(load_octet(at(col))) + sum_of_squares(load_octet(at(col + Octet::kSize)));
    return norm_factor(squares);
  }

  /// Turns two neighbouring columns with their partners in the upper half, unless they are a value's.
  VD_DEVICE static void rotate(Pair& low, Pair& high, Rotation first, Rotation second, bool is_value) {
    const Pair cos = is_value ? Pair{1, 1} : Pair{first.cos, second.cos};
    const Pair sin = is_value ? Pair{0, 0} : Pair{first.sin, second.sin};
    const auto turned = [&](Pair own, Pair other) {
      return Pair{multiply_add(own.first, cos.first, other.first),
                  multiply_add(own.second, cos.second, other.second)};
    };
    const Pair turned_low = turned(low, high * sin * -1);
    high = turned(high, low * sin);
    low = turned_low;
  }

  /// Calls `put(col, pair)` for all of head `index` of a slice, into which `at(col)` points. A value is
  /// passed on as it is. A query or key is RMS-normed if it has a gain, and then rotated by the token's
  /// `turns`.
  template <class Team, class At, class Put>
  VD_DEVICE void operator()(Team& team, int index, const Rotation* turns, At at, Put put) const {
    const int dim = args.dim, half = dim / 2;
    const bool is_value = index > args.group;
    const bf16* gain = gain_of(index);
    float scale = 1;
    if (gain != nullptr && args.in_order) {
      scale = norm_factor_in_order(at);
    } else if (gain != nullptr) {
      float squares = 0;
      team.each(half / 2, [&](int pair) {
        const Pair low = load_pair(at(2 * pair)), high = load_pair(at(2 * pair + half)),
                   sum = low * low + high * high;
        squares += sum.first + sum.second;
      });
      scale = norm_factor(team.sum(squares));
    }
    team.each(half / 2, [&](int pair) {
      const int col = 2 * pair;
      Pair low = load_pair(at(col)), high = load_pair(at(col + half));
      if (gain != nullptr)
        low = low * load_pair(gain + col) * scale, high = high * load_pair(gain + col + half) * scale;
      rotate(low, high, turns[col], turns[col + 1], is_value);
      put(col, low);
      put(col + half, high);
    });
  }
};

/// Rotates queries and keys, and appends keys and values to the cache. A chunk is a KV head's slice of all
/// the task's rows. Neighbouring threads take neighbouring rows, which is how pages lie.
template <bool Fp8 = false>
struct RotateAndAppend {
  static constexpr auto kName = Fp8 ? "rotate_and_append_fp8" : "rotate_and_append";
  static constexpr int kRows = 8;
  using Args = AttentionArgs;
  struct Scratch {
    Rotation turns[kLargestSmallHead / 2][kRows];
    float scales[kLargestGroup + 1][kRows];
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<RowPlace> places, Stream<bf16, Core> qkv,
                      Held<float> frequencies, Held<bf16> q_gain, Held<bf16> k_gain, Sink queries,
                      Sink cache) {
    const HeadRotator rotator{args, q_gain, k_gain};
    const int dim = args.dim, half = dim / 2, group = args.group;
    Scratch& scratch = *core.template scratch<Scratch>();
    const auto each_row_of = [&](int count, auto f) {
      core.each(count * kRows, [&](unsigned item) {
        if (const int row = item % kRows; row < places.size) f(row, static_cast<int>(item / kRows));
      });
    };
    each_row_of(half, [&](int row, int index) {
      scratch.turns[index][row] = rotator.turn(frequencies, places[row].position, index);
    });
    const Sink::Open to_queries(queries), to_cache(cache);
    // A thread keeps its turns for every few heads.
    constexpr int kThreadsOfRow = 32;
    const int octet_bits = half > 4 * Octet::kSize ? 3 : 2;
    for (int kv_head = 0; qkv.has_next(); ++kv_head) {
      const Tile<bf16> tile = qkv.next();
      each_row_of(q_gain ? group + 1 : 0, [&](int row, int head) {
        scratch.scales[head][row] =
            rotator.norm_factor_in_order([&](int col) { return tile.at(row, head * dim + col); });
      });
      if (q_gain || kv_head == 0) core.sync();
      each_row_of(kThreadsOfRow, [&](int row, int index) {
        const int cache_row = places[row].cache_row, col = (index & ((1 << octet_bits) - 1)) * Octet::kSize;
        if (cache_row < 0 || col >= half) return;
        Rotation turns[Octet::kSize];
        VD_UNROLL
        for (int i = 0; i < Octet::kSize; ++i) turns[i] = scratch.turns[col + i][row];
        // In fp8, a key takes its value along.
        VD_NO_UNROLL
        for (int head = index >> octet_bits; head < group + (Fp8 ? 1 : 2);
             head += kThreadsOfRow >> octet_bits) {
          Octet low = tile.octet(row, head * dim + col), high = tile.octet(row, head * dim + half + col);
          if (const bf16* gain = rotator.gain_of(head)) {
            const auto normed = [scale = scratch.scales[head][row]](Pair value, Pair factor) {
              return value * factor * scale;
            };
            low = zip(low, load_octet(gain + col), normed),
            high = zip(high, load_octet(gain + half + col), normed);
          }
          VD_UNROLL
          for (int i = 0; i < Octet::kSize / 2; ++i)
            if (head <= group)
              HeadRotator::rotate(low.pairs[i], high.pairs[i], turns[2 * i], turns[2 * i + 1], false);
          const auto put = [&](const Sink::Open& sink, int to_row, int first) {
            sink.write([&](const Writer& writer) {
              writer.put_octet(to_row, first + col, low, Octet::kSize);
              writer.put_octet(to_row, first + half + col, high, Octet::kSize);
            });
          };
          if (head < group) {
            put(to_queries, row, (kv_head * group + head) * args.head_pitch());
          } else if constexpr (Fp8) {
            const bf16 *low_values = tile.at(row, (group + 1) * dim + col),
                       *high_values = tile.at(row, (group + 1) * dim + half + col);
            append_in_fp8(to_cache, {cache_row, kv_head * dim + col}, low, low_values);
            append_in_fp8(to_cache, {cache_row, kv_head * dim + half + col}, high, high_values);
          } else {
            const CachePlace to = args.place_in_cache(cache_row, (head - group) * dim);
            put(to_cache, to.row, 2 * kv_head * dim + to.col);
          }
        }
      });
      if (q_gain) core.sync();
    }
  }

 private:
  VD_DEVICE static void append_in_fp8(const Sink::Open& cache, CachePlace to, const Octet& key,
                                      const bf16* value) {
    cache.write([&](const Writer& writer) {
      VD_UNROLL
      for (int i = 0; i < Octet::kSize / 2; ++i)
        writer.put_bits(to.row, to.col + 2 * i,
                        fp8_cache::word_of(pack_pair(key.pairs[i].first, key.pairs[i].second),
                                           reinterpret_cast<const uint32_t*>(value)[i]));
    });
  }
};

}  // namespace vdcores

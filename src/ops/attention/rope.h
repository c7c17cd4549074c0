#pragma once

#include "graph/graph.h"
#include "ops/attention/records.h"

namespace vdcores {

/// Prepares one token's heads for attention. A KV head's slice of a row is its query heads, its key
/// and its value.
struct HeadRotator {
  const AttentionArgs& args;
  const Held<float>& frequencies;
  const Held<bf16>& q_gain;
  const Held<bf16>& k_gain;

  /// Calls `put(col, pair)` for all of head `index` of a slice. A value is passed on as it is. A query
  /// or key is RMS-normed if it has a gain, and then has columns i and i + dim / 2 rotated together.
  template <class Team, class Put>
  VD_DEVICE void operator()(Team& team, const bf16* slice, int index, int position, Put put) const {
    const int dim = args.dim, half = dim / 2;
    const bf16* head = slice + index * dim;
    const bool is_value = index > args.group;
    const bf16* gain = !q_gain || is_value ? nullptr : index < args.group ? q_gain.values() : k_gain.values();
    float scale = is_value ? 1 : args.rope_scale;
    if (gain != nullptr) {
      float squares = 0;
      team.each(half, [&](int pair) {
        const auto [a, b] = load_pair(head + 2 * pair);
        squares += a * a + b * b;
      });
      scale *= inverse_sqrt(quotient(team.sum(squares), static_cast<float>(dim)) + args.eps);
    }
    team.each(half / 2, [&](int pair) {
      const int col = 2 * pair;
      const auto scaled = [&](int at) {
        return load_pair(head + at) * (gain != nullptr ? load_pair(gain + at) : Pair{1, 1}) * scale;
      };
      Pair low = scaled(col), high = scaled(col + half);
      if (!is_value) {
        const Pair speed = load_pair(frequencies.values() + col);
        rotate(low.first, high.first, static_cast<float>(position) * speed.first);
        rotate(low.second, high.second, static_cast<float>(position) * speed.second);
      }
      put(col, low);
      put(col + half, high);
    });
  }

 private:
  VD_DEVICE static void rotate(float& low, float& high, float angle) {
    const Rotation by = rotation(angle);
    const float old_low = low;
    low = old_low * by.cos - high * by.sin;
    high = high * by.cos + old_low * by.sin;
  }
};

/// Rotates queries and keys, and appends keys and values to the cache. A chunk is a KV head's slice of some
/// rows.
struct RotateAndAppend {
  static constexpr auto kName = "rotate_and_append";
  using Args = AttentionArgs;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<RowPlace> places, Stream<bf16, Core> qkv,
                      Held<float> frequencies, Held<bf16> q_gain, Held<bf16> k_gain, Sink queries,
                      Sink cache) {
    const HeadRotator rotate{args, frequencies, q_gain, k_gain};
    const int heads = args.group + 2;
    for (int kv_head = 0; qkv.has_next(); ++kv_head) {
      const Tile<bf16> tile = qkv.next();
      core.each_team(tile.rows * heads, [&](auto& team, int item) {
        const int row = item / heads, index = item - row * heads;
        const RowPlace place = places[row];
        if (place.cache_row < 0) return;
        const bool is_query = index < args.group;
        const Sink sink = is_query ? Sink(queries) : Sink(cache);
        const int first_col = is_query ? (kv_head * args.group + index) * args.head_pitch()
                                       : (2 * kv_head + index - args.group) * args.dim;
        rotate(team, tile.at(row, 0), index, place.position, [&](int col, Pair values) {
          sink.put_pair(is_query ? row : place.cache_row, first_col + col, values);
        });
      });
    }
  }
};

}  // namespace vdcores

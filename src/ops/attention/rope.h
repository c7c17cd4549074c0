#pragma once

#include "graph/graph.h"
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

  /// Calls `put(col, pair)` for all of head `index` of a slice. A value is passed on as it is. A query or
  /// key is RMS-normed if it has a gain, and then rotated by the token's `turns`.
  template <class Team, class Put>
  VD_DEVICE void operator()(Team& team, const bf16* slice, int index, const Rotation* turns, Put put) const {
    const int dim = args.dim, half = dim / 2;
    const bf16* head = slice + index * dim;
    const bool is_value = index > args.group;
    const bf16* gain = !q_gain || is_value ? nullptr : index < args.group ? q_gain.values() : k_gain.values();
    float scale = 1;
    if (gain != nullptr) {
      float squares = 0;
      team.each(half / 2, [&](int pair) {
        const Pair low = load_pair(head + 2 * pair), high = load_pair(head + 2 * pair + half),
                   sum = low * low + high * high;
        squares += sum.first + sum.second;
      });
      scale = inverse_sqrt(quotient(team.sum(squares), static_cast<float>(dim)) + args.eps);
    }
    team.each(half / 2, [&](int pair) {
      const int col = 2 * pair;
      Pair low = load_pair(head + col), high = load_pair(head + col + half);
      const Rotation first = turns[col], second = turns[col + 1];
      if (gain != nullptr)
        low = low * load_pair(gain + col) * scale, high = high * load_pair(gain + col + half) * scale;
      const Pair cos = is_value ? Pair{1, 1} : Pair{first.cos, second.cos};
      const Pair sin = is_value ? Pair{0, 0} : Pair{first.sin, second.sin};
      put(col, low * cos + high * sin * -1);
      put(col + half, high * cos + low * sin);
    });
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
    const HeadRotator rotate{args, q_gain, k_gain};
    const int heads = args.group + 2, half = args.dim / 2;
    auto* turns = core.template scratch<Rotation>();
    core.each(places.size, half, [&](int row, int index) {
      turns[row * half + index] = rotate.turn(frequencies, places[row].position, index);
    });
    core.sync();
    for (int kv_head = 0; qkv.has_next(); ++kv_head) {
      const Tile<bf16> tile = qkv.next();
      // With few rows, a row's heads go to different teams.
      const int ways = tile.rows < 4 ? 8 : 1;
      core.each_team(tile.rows * ways, [&](auto& team, int item) {
        const int row = ways == 1 ? item : item / 8, cache_row = places[row].cache_row;
        if (cache_row < 0) return;
        const auto rotate_into = [&](const Sink& sink, int first, int end, int to_row, int to_col,
                                     int pitch) {
          sink.write([&](const Writer& writer) {
            for (int index = first; index < end; ++index)
              if (ways == 1 || index % 8 == item % 8)
                rotate(team, tile.at(row, 0), index, turns + row * half, [&](int col, Pair values) {
                  writer.put_pair(to_row, to_col + (index - first) * pitch + col, values);
                });
          });
        };
        rotate_into(queries, 0, args.group, row, kv_head * args.group * args.head_pitch(), args.head_pitch());
        rotate_into(cache, args.group, heads, cache_row, kv_head * 2 * args.dim, args.dim);
      });
    }
  }
};

}  // namespace vdcores

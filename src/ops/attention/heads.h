// Prepares heads that are not plain: of any size, rotated in part, and with a norm of the values.
#pragma once

#include "isa/ports.h"
#include "ops/attention/fp8_cache.h"
#include "ops/attention/records.h"

namespace vdcores {

/// One position's cosines for the first columns of a head, and then as many sines.
struct Turns {
  float* data;
  int half;  // a multiple of 8; each column below it turns with the one so much further on

  VD_DEVICE void set(const AttentionArgs& args, const Held<float>& frequencies, int position,
                     int index) const {
    const Rotation by = rotation(static_cast<float>(position) * frequencies.values()[index]);
    data[index] = by.cos * args.rope_scale;
    data[half + index] = by.sin * args.rope_scale;
  }
  VD_DEVICE Octet cos(int col) const { return load_octet(data + col, data + col + 4); }
  VD_DEVICE Octet sin(int col) const { return cos(half + col); }
};

/// One token's slice; see `AttentionArgs::slice_cols`. Its heads are numbered: the queries, the key, the
/// value.
struct SliceHeads {
  const AttentionArgs& args;
  const bf16* slice;
  Held<bf16> q_gain, k_gain;
  Turns turns;
  int first_col = 0;  // at `slice`, if that is only a part

  VD_DEVICE int col_of(int head) const {
    return lesser(head, args.group) * args.query_pitch() +
           (head > args.group && !args.key_is_value ? args.dim : 0) - first_col;
  }
  VD_DEVICE Octet gate(int head, int col) const { return load_octet(start_of(head) + args.dim + col); }

  /// 1 for a head that has no norm.
  template <class Team>
  VD_DEVICE float norm_factor(Team& team, int head) const {
    if (head > args.group ? !args.norms_values : gain_of(head) == nullptr) return 1;
    float squares = 0;
    team.each(args.dim / Octet::kSize, [&](int octet) {
      squares += sum_of_squares(load_octet(start_of(head) + octet * Octet::kSize));
    });
    return inverse_sqrt(quotient(team.sum(squares), static_cast<float>(args.dim)) + args.eps);
  }

  /// Normed by `scale`, and rotated unless it is the value's.
  VD_DEVICE Octet octet(int head, float scale, int col) const {
    const bf16 *start = start_of(head), *gain = gain_of(head);
    const Octet own = normed(start, gain, scale, col);
    if (head > args.group || col >= 2 * turns.half) return own;
    const bool is_low = col < turns.half;
    const int index = is_low ? col : col - turns.half;
    const Octet partner = normed(start, gain, is_low ? -scale : scale, is_low ? col + turns.half : index);
    const auto times = [](Pair a, Pair b) { return a * b; };
    return zip(own, turns.cos(index), times) + zip(partner, turns.sin(index), times);
  }

 private:
  VD_DEVICE const bf16* start_of(int head) const { return slice + col_of(head); }
  VD_DEVICE const bf16* gain_of(int head) const {
    if (head < args.group) return q_gain ? q_gain.values() : nullptr;
    return head == args.group && k_gain ? k_gain.values() : nullptr;
  }

  VD_DEVICE static Octet normed(const bf16* head, const bf16* gain, float scale, int col) {
    const Octet values = load_octet(head + col);
    if (gain == nullptr) return zip(values, values, [&](Pair value, Pair /*same*/) { return value * scale; });
    return zip(values, load_octet(gain + col),
               [&](Pair value, Pair factor) { return value * factor * scale; });
  }
};

/// As `RotateAndAppend`. A chunk is a KV head's slice of some of the task's rows. Gates are passed on, after
/// all of a KV head's queries.
struct PrepareHeads {
  static constexpr auto kName = "prepare_heads";
  using Args = AttentionArgs;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<RowPlace> places, Stream<bf16, Core> qkv,
                      Held<float> frequencies, Held<bf16> q_gain, Held<bf16> k_gain, Sink queries,
                      Sink cache) {
    const int half = frequencies.cols, jobs = args.group + (args.borrows_cache ? 0 : 1);
    const auto turns_of = [&](int row) {
      return Turns{core.template scratch<float>() + 2 * half * row, half};
    };
    core.each(places.size, half,
              [&](int row, int index) { turns_of(row).set(args, frequencies, places[row].position, index); });
    core.sync();
    while (qkv.has_next()) {
      const Tile<bf16> tile = qkv.next();
      const int kv_head = tile.first_col / args.slice_cols();
      core.each_team(tile.rows * jobs, [&](auto& team, int job) {
        const int row = tile.first_row + job / jobs, head = job % jobs, cache_row = places[row].cache_row;
        if (cache_row < 0) return;
        const SliceHeads heads{args, tile.at(job / jobs, 0), q_gain, k_gain, turns_of(row)};
        if (head == args.group) return append(team, heads, cache, cache_row, kv_head * args.cached_cols());
        const int first = kv_head * args.prepared_cols() + head * args.head_pitch();
        const float scale = heads.norm_factor(team, head);
        team.each(args.dim / Octet::kSize, [&](int octet) {
          const int col = octet * Octet::kSize;
          const Octet values = heads.octet(head, scale, col);
          queries.write([&](const Writer& writer) {
            writer.put_octet(row, first + col, values, Octet::kSize);
            if (args.gated)
              writer.put_octet(row, first + args.group * args.head_pitch() + col, heads.gate(head, col),
                               Octet::kSize);
          });
        });
      });
    }
  }

 private:
  template <class Team>
  VD_DEVICE static void append(Team& team, const SliceHeads& heads, const Sink& cache, int row, int first) {
    const AttentionArgs& args = heads.args;
    const float key_scale = heads.norm_factor(team, args.group),
                value_scale = heads.norm_factor(team, args.group + 1);
    team.each(args.dim / Octet::kSize, [&](int octet) {
      const int col = octet * Octet::kSize;
      const Octet key = heads.octet(args.group, key_scale, col),
                  value = heads.octet(args.group + 1, value_scale, col);
      cache.write([&](const Writer& writer) {
        const auto put = [&](int cached_col, const Octet& values) {
          const CachePlace to = args.place_in_cache(row, cached_col);
          writer.put_octet(to.row, first + to.col, values, Octet::kSize);
        };
        if (!args.fp8) return put(col, key), put(args.dim + col, value);
        VD_UNROLL
        for (int i = 0; i < Octet::kSize / 2; ++i)
          writer.put_bits(row, first + col + 2 * i,
                          fp8_cache::word_of(pack_pair(key.pairs[i].first, key.pairs[i].second),
                                             pack_pair(value.pairs[i].first, value.pairs[i].second)));
      });
    });
  }
};

}  // namespace vdcores

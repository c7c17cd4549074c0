// Prepares heads for the general handlers: of any size, rotated in part, and with a norm of the values.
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

/// What a team of threads makes of one token's slice; see `AttentionArgs::slice_cols`.
struct SliceHeads {
  const AttentionArgs& args;
  const bf16* slice;
  Held<bf16> q_gain, k_gain;
  Turns turns;

  /// Calls `put(col, octet)` for all of a query head.
  template <class Team, class Put>
  VD_DEVICE void query(Team& team, int index, Put put) const {
    const bf16* head = slice + index * args.query_pitch();
    const float scale = q_gain ? norm_factor(team, head) : 1;
    each_octet(team, [&](int col) { put(col, rotated(head, q_gain, scale, col)); });
  }

  /// Calls `put(col, octet)` for the key and for the value, whose columns follow. In fp8 it calls
  /// `put_word(col, word)` instead.
  template <class Team, class Put, class PutWord>
  VD_DEVICE void key_and_value(Team& team, bool fp8, Put put, PutWord put_word) const {
    const bf16 *key = slice + args.group * args.query_pitch(),
               *value = args.key_is_value ? key : key + args.dim;
    const float key_scale = k_gain ? norm_factor(team, key) : 1;
    const float value_scale = args.norms_values ? norm_factor(team, value) : 1;
    each_octet(team, [&](int col) {
      const Octet keys = rotated(key, k_gain, key_scale, col), values = normed(value, {}, value_scale, col);
      if (!fp8) return put(col, keys), put(args.dim + col, values);
      VD_UNROLL
      for (int i = 0; i < Octet::kSize / 2; ++i)
        put_word(col + 2 * i, fp8_cache::word_of(pack_pair(keys.pairs[i].first, keys.pairs[i].second),
                                                 pack_pair(values.pairs[i].first, values.pairs[i].second)));
    });
  }

 private:
  template <class Team, class F>
  VD_DEVICE void each_octet(Team& team, F f) const {
    team.each(args.dim / Octet::kSize, [&](int octet) { f(octet * Octet::kSize); });
  }

  template <class Team>
  VD_DEVICE float norm_factor(Team& team, const bf16* head) const {
    float squares = 0;
    each_octet(team, [&](int col) { squares += sum_of_squares(load_octet(head + col)); });
    return inverse_sqrt(quotient(team.sum(squares), static_cast<float>(args.dim)) + args.eps);
  }

  VD_DEVICE static Octet normed(const bf16* head, const Held<bf16>& gain, float scale, int col) {
    const Octet values = load_octet(head + col);
    if (!gain) return zip(values, values, [&](Pair value, Pair /*same*/) { return value * scale; });
    return zip(values, load_octet(gain.values() + col),
               [&](Pair value, Pair factor) { return value * factor * scale; });
  }

  VD_DEVICE Octet rotated(const bf16* head, const Held<bf16>& gain, float scale, int col) const {
    const Octet own = normed(head, gain, scale, col);
    if (col >= 2 * turns.half) return own;
    const bool is_low = col < turns.half;
    const int index = is_low ? col : col - turns.half;
    const Octet partner = normed(head, gain, is_low ? -scale : scale, is_low ? col + turns.half : index);
    const auto times = [](Pair a, Pair b) { return a * b; };
    return zip(own, turns.cos(index), times) + zip(partner, turns.sin(index), times);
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
        heads.query(team, head, [&](int col, const Octet& values) {
          queries.write([&](const Writer& writer) {
            writer.put_octet(row, first + col, values, Octet::kSize);
            if (args.gated)
              writer.put_octet(row, first + args.group * args.head_pitch() + col,
                               load_octet(heads.slice + head * args.query_pitch() + args.dim + col),
                               Octet::kSize);
          });
        });
      });
    }
  }

 private:
  template <class Team>
  VD_DEVICE static void append(Team& team, const SliceHeads& heads, const Sink& cache, int row, int first) {
    heads.key_and_value(
        team, heads.args.fp8,
        [&](int col, const Octet& values) {
          const CachePlace to = heads.args.place_in_cache(row, col);
          cache.write(
              [&](const Writer& writer) { writer.put_octet(to.row, first + to.col, values, Octet::kSize); });
        },
        [&](int col, uint32_t word) {
          cache.write([&](const Writer& writer) { writer.put_bits(row, first + col, word); });
        });
  }
};

}  // namespace vdcores

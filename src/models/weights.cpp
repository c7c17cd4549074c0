#include "models/weights.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "base/parallel.h"
#include "base/require.h"
#include "checkpoint/stacked_experts.h"
#include "ops/formats/round_weights.h"

namespace vdcores {
namespace {

/// Calls `visit(part, first_row_of_part, rows)` for the stretches of one part that make up `span`.
template <class Visit>
void each_stretch(const WeightSpec& spec, Span span, Visit visit) {
  const int period = spec.rows() / spec.runs;
  for (int run = span.begin / period, row = run * period; row < span.end(); ++run)
    for (const WeightPart& part : spec.parts) {
      const Span whole{row, part.rows / spec.runs};
      const Span wanted{std::max(row, span.begin), whole.overlap(span)};
      if (wanted.size > 0) visit(part, run * whole.size + wanted.begin - row, wanted);
      row = whole.end();
    }
}

/// Calls `visit(part, first_row_of_tensor, places)` for each part, with the places in `span` of the rows that
/// it has there. Those rows are neighbours in their tensor.
template <class Visit>
void each_part(const WeightSpec& spec, Span span, Visit visit) {
  for (const WeightPart& wanted : spec.parts) {
    int first_row = 0;
    std::vector<int> places;
    each_stretch(spec, span, [&](const WeightPart& part, int first, Span to) {
      if (&part != &wanted) return;
      if (places.empty()) first_row = part.first_row + first;
      for (int row = to.begin; row < to.end(); ++row) places.push_back(row - span.begin);
    });
    if (!places.empty()) visit(wanted, first_row, places);
  }
}

void check(const WeightSpec& spec, const WeightSource& source) {
  for (const WeightPart& part : spec.parts)
    spec.cols == 0 ? source.check(part.name, 1, part.rows_of_tensor())
                   : source.check(part.name, part.rows_of_tensor(), spec.cols);
}

void pack_vector(const WeightSpec& spec, const WeightSource& source, bf16* out) {
  each_part(spec, {0, spec.rows()}, [&](const WeightPart& part, int first, const std::vector<int>& places) {
    std::vector<bf16> plain(part.rows_of_tensor());
    source.read_rows(part.name, 1, part.rows_of_tensor(), 0, 1, plain.data());
    for (const int place : places) {
      const bf16 value = plain[first++];
      out[place] = spec.offset == 0 ? value : bf16(float{value} + spec.offset);
    }
  });
}

/// Writes rows `span` to `out`, which stands for the span's first row group. A vector comes whole.
void pack(const WeightSpec& spec, const WeightSource& source, Span span, std::byte* out) {
  const int cols = spec.cols;
  if (cols == 0) return pack_vector(spec, source, reinterpret_cast<bf16*>(out));
  constexpr int kUnitCols = kUnitBytes / sizeof(bf16);
  const Layout packed = spec.layout();
  std::vector<bf16> plain;
  each_part(spec, span, [&](const WeightPart& part, int first, const std::vector<int>& places) {
    // A few rows at a time stay in the cache between being read and being spread out.
    const int rows = static_cast<int>(places.size()),
              step = source.is_transposed(part.name) ? rows : kWeightGroup;
    for (int done = 0; done < rows; done += step) {
      const int count = std::min(step, rows - done);
      plain.resize(size_t{1} * count * cols + kUnitCols);
      source.read_rows(part.name, part.rows_of_tensor(), cols, first + done, count, plain.data());
      for (int row = 0; row < count; ++row) {
        std::byte* unit = out + packed.offset(places[done + row], 0);
        for (int col = 0; col < cols; col += kUnitCols, unit += ptrdiff_t{kWeightGroup} * kUnitBytes)
          std::memcpy(unit, &plain[size_t{1} * row * cols + col], kUnitBytes);
      }
    }
  });
}

/// The same for a source that has the codes of the spec's format.
void pack_codes(const WeightSpec& spec, const WeightSource& source, Span span, std::byte* out) {
  QuantizedRows read;
  // A part's rows come at once, because a file that has a column for each takes as many calls for a few.
  each_part(spec, span, [&](const WeightPart& part, int first, const std::vector<int>& places) {
    source.read_codes(part.name, spec.format, part.rows_of_tensor(), spec.cols, first, std::ssize(places),
                      read);
    for (int row = 0; row < std::ssize(places); ++row)
      pack_row(spec.format, read, row, spec.cols, out, places[row]);
  });
}

/// Whether a weight is bf16 in its source, and gets its format on the device.
bool is_rounded(const WeightSpec& spec, const WeightSource& source) {
  return can_round_to(spec.format) && source.format_of(spec.parts.front().name) != spec.format;
}

/// Whole tiles of one weight.
struct WeightPiece {
  const std::string* name;
  const WeightSpec* spec;
  bool is_rounded;
  Span rows;
  std::byte* to;
  int64_t bytes;

  [[nodiscard]] int64_t uploaded_bytes() const {
    return is_rounded ? ceil_div(rows.size, kWeightGroup) * spec->layout().pitch() : bytes;
  }
};

/// Moves pieces to a device, on any number of threads.
class Mover {
 public:
  Mover(const WeightSource& source, Backend& backend, std::span<const WeightPiece> pieces)
      : source_(source), backend_(backend) {
    for (const WeightPiece& piece : pieces) {
      host_bytes_ = std::max(host_bytes_, piece.uploaded_bytes());
      if (piece.is_rounded)
        device_bytes_ =
            std::max(device_bytes_,
                     piece.uploaded_bytes() + rounding_scratch_bytes(piece.rows.size, piece.spec->cols));
    }
  }

  /// Returns false if rounding changed the piece too much.
  bool move(const WeightPiece& piece) {
    const WeightSpec& spec = *piece.spec;
    const Staging& staging = own_staging();
    std::byte *packed = staging.host.get(), *plain = staging.device.get();
    const int64_t bytes = piece.uploaded_bytes();
    const bool is_bf16 = piece.is_rounded || spec.format == WeightFormat::kBf16;
    const bool writes_every_byte = is_bf16 && spec.cols > 0 && piece.rows.size % kWeightGroup == 0;
    if (!writes_every_byte) std::memset(packed, 0, bytes);
    (is_bf16 ? pack : pack_codes)(spec, source_, piece.rows, packed);
    backend_.upload(piece.is_rounded ? plain : piece.to, packed, bytes);
    return !piece.is_rounded ||
           round_weights(backend_, spec.format, plain, piece.rows.size, spec.cols, piece.to, plain + bytes);
  }

 private:
  struct Staging {
    Buffer host;  // pinned, or a GPU's driver would first copy it to memory that is
    Buffer device;
  };

  const Staging& own_staging() {
    std::unique_lock lock(mutex_);
    Staging& staging = staging_[std::this_thread::get_id()];
    lock.unlock();
    if (!staging.host) staging = {backend_.allocate_results(host_bytes_), backend_.allocate(device_bytes_)};
    return staging;
  }

  const WeightSource& source_;
  Backend& backend_;
  int64_t host_bytes_ = 0, device_bytes_ = 0;  // enough for any piece
  std::mutex mutex_;
  std::map<std::thread::id, Staging> staging_;
};

}  // namespace

DeviceWeights DeviceWeights::reserve(const WeightSpecs& specs, const WeightSource& source, Backend& backend,
                                     std::set<std::string> used) {
  // A wrong number of experts looks like a wrong size in their stack, but a router's shape shows it.
  for (const bool of_experts : {false, true})
    for (const auto& [name, spec] : specs)
      if (is_of_experts(spec.parts.front().name) == of_experts) check(spec, source);
  for (const auto& [name, spec] : specs)
    for (const WeightPart& part : spec.parts) used.insert(part.name);
  source.refuse_leftovers(used);
  DeviceWeights weights(backend);
  weights.allocate(specs, source);
  return weights;
}

DeviceWeights DeviceWeights::load(const WeightSpecs& specs, const WeightSource& source, Backend& backend,
                                  std::set<std::string> used) {
  DeviceWeights weights = reserve(specs, source, backend, std::move(used));
  weights.fill(source, nullptr);
  weights.refill_in_bf16(source);
  return weights;
}

void DeviceWeights::refill_in_bf16(const WeightSource& source) {
  WeightSpecs again;
  for (const std::string& name : kept_in_bf16_) {
    (again[name] = newest_.at(name)).format = WeightFormat::kBf16;
    memory_.erase(name);
  }
  if (again.empty()) return;
  allocate(std::move(again), source);
  fill(source, nullptr);
}

void DeviceWeights::allocate(WeightSpecs specs, const WeightSource& source) {
  constexpr int64_t kAlignment = 1024;
  Backend& backend = *backend_;
  int64_t total = 0, together = 0;
  for (const auto& [name, spec] : specs) {
    total += round_up(spec.stored_layout().bytes(), kAlignment);
    together += is_rounded(spec, source) ? 0 : round_up(spec.stored_layout().bytes(), kAlignment);
  }
  require(total <= backend.free_bytes(), "too little memory: the weights{} take {} MiB, and {} has {} MiB",
          kept_in_bf16_.empty() ? "" : " that must stay in bf16", total >> 20, backend.description(),
          backend.free_bytes() >> 20);
  std::byte* next = shared_memory_.emplace_back(backend.allocate(together)).get();
  for (const auto& [name, spec] : specs) {
    const int64_t bytes = spec.stored_layout().bytes();
    addresses_[name] = is_rounded(spec, source) ? (memory_[name] = backend.allocate(bytes)).get()
                                                : std::exchange(next, next + round_up(bytes, kAlignment));
  }
  newest_ = std::move(specs);
}

void DeviceWeights::fill(const WeightSource& source, const Progress& progress) {
  constexpr int64_t kPieceBytes = 4 << 20;
  std::vector<WeightPiece> pieces;
  int64_t total = 0;
  for (const auto& [name, spec] : newest_) {
    const Layout plain = spec.layout(), stored = spec.stored_layout();
    std::byte* address = addresses_.at(name);
    const bool rounds = is_rounded(spec, source);
    total += stored.bytes();
    const int step = static_cast<int>(ceil_div(kPieceBytes, plain.pitch())) * plain.group;
    for (int row = 0; row < plain.rows; row += step) {
      const Span rows = Span{row, step}.clipped(plain.rows);
      pieces.push_back({&name, &spec, rounds, rows, address + row / plain.group * stored.pitch(),
                        ceil_div(rows.size, plain.group) * stored.pitch()});
    }
  }

  Mover mover(source, *backend_, pieces);
  std::vector<uint8_t> is_accepted(pieces.size());
  int64_t done = 0;
  parallel_for(
      pieces.size(), [&](size_t index) { is_accepted[index] = mover.move(pieces[index]) ? 1 : 0; },
      [&](size_t index) {
        if (is_accepted[index] == 0) kept_in_bf16_.insert(*pieces[index].name);
        done += pieces[index].bytes;
        if (progress) progress(index + 1 < pieces.size() ? done : total, total);
      });
}

std::byte* DeviceWeights::find(const std::string& name) const {
  const auto entry = addresses_.find(name);
  return entry == addresses_.end() ? nullptr : entry->second;
}

}  // namespace vdcores

#include "record/cpu/packing.hpp"

#include <algorithm>

namespace tokenferry::record {
namespace {

using device::Stores;

bool whole_blocks(Runs runs) {
  return std::ranges::all_of(runs, [](Run run) { return run.bytes % (2 * kBlockValues) == 0; });
}

const std::byte* address_after(Runs runs, std::size_t run) {
  return run + 1 < runs.size() ? runs[run + 1].address : nullptr;
}

/// Of each group of eight values, the sampled one's place in its block.
constexpr auto kSampledPlaces = [] {
  std::array<std::uint8_t, kSegmentBytes / 16> places{};
  for (std::uint32_t group = 0; group < places.size(); ++group)
    places[group] = ((8 * group) + sampled(group)) % kBlockValues;
  return places;
}();

/// A fork must not find a thread initialising them.
[[gnu::constructor]] void find_codec_loops_at_load() { supported_codec_loops(); }

}  // namespace

const std::vector<CodecLoops>& supported_codec_loops() {
  static const auto sets = [] {
    std::vector<CodecLoops> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi") &&
        __builtin_cpu_supports("avx512vbmi2")) {
      found.push_back(avx512_codec_loops());
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi"))
      found.push_back(avx2_codec_loops());
#endif
    found.push_back(portable_codec_loops());
    return found;
  }();
  return sets;
}

std::uint32_t bytes_in(Runs runs) {
  std::uint32_t bytes = 0;
  for (const Run run : runs) bytes += run.bytes;
  return bytes;
}

void Packer::gather(Runs raw, std::byte* to, Stores stores) const {
  for (std::size_t i = 0; i < raw.size(); to += raw[i++].bytes)
    vectors_.copy({raw[i].address, &to, 1, raw[i].bytes, address_after(raw, i)}, stores);
}

void Packer::scatter(const std::byte* from, Runs raw, Stores stores) const {
  for (const Run& run : raw) {
    if (run.address != nullptr)
      vectors_.copy({from, &run.address, 1, run.bytes, from + run.bytes}, stores);
    from += run.bytes;
  }
}

template <class Visit>
void Packer::for_blocks(Runs raw, const Visit& visit) {
  const Run gathered{values_.data(), bytes_in(raw)};
  if (!whole_blocks(raw)) {
    gather(raw, gathered.address, Stores::cached);
    raw = {&gathered, 1};
  }
  std::uint32_t first = 0;
  for (std::size_t i = 0; i < raw.size(); first += raw[i++].bytes / 2) {
    visit(
        Split{raw[i].address, raw[i].bytes / 2, &exponents_[first], nullptr, address_after(raw, i)},
        first);
  }
}

Form Packer::measure(Runs raw) {
  std::uint16_t counts[8][256] = {};
  for_blocks(raw, [&](const Split& task, std::uint32_t first) {
    loops_.sample(task, {&kSampledPlaces[first / 8], counts});
  });
  std::array<std::uint32_t, 256> histogram{};
  for (std::size_t exponent = 0; exponent < 256; ++exponent) {
    std::uint16_t sum = 0;
    for (const auto& own : counts) sum += own[exponent];
    histogram[exponent] = sum;
  }
  const std::uint32_t base = best_base(histogram.data());
  const std::uint32_t bytes = bytes_in(raw);
  const auto [escapes, lowest, highest] = loops_.survey(exponents_.data(), bytes / 2, base);
  return choose_form(bytes, {base, escapes, lowest, highest});
}

void Packer::pack(Runs raw, Form form, std::uint8_t* body) {
  const Packed packed{bytes_in(raw) / 2, form};
  for_blocks(raw, [&](Split task, std::uint32_t first) {
    task.mantissas = body + packed.mantissas_at() + first;
    loops_.split(task);
  });
  std::uint8_t* escapes = escapes_.data();
  const std::uint32_t count =
      loops_.encode(exponents_.data(), packed.values, form.base, body, escapes);
  std::uint8_t* list = body + packed.escapes_at();
  const std::size_t room = packed.escape_bytes();
  if (form.mode == Mode::nibble_escapes) {
    const std::uint8_t high = form.low + kEscape;  // As `nibble_for`, in bytes, which vectorise.
    for (std::size_t i = 0; i < count; ++i)
      escapes[i] = (escapes[i] - (escapes[i] < form.base ? form.low : high)) & 15U;
  }
  if (count < 2 * room) std::fill(escapes + count, escapes + (2 * room), 0);
  if (form.mode == Mode::nibble_escapes) {
    for (std::size_t i = 0; i < room; ++i) list[i] = escapes[i] | (escapes[room + i] << 4U);
  } else {
    std::copy_n(escapes, room, list);
  }
}

std::uint32_t Packer::read_escapes(const std::uint8_t* body, Packed packed) {
  const std::uint8_t* list = body + packed.escapes_at();
  const std::size_t room = packed.escape_bytes();
  std::uint8_t* escapes = escapes_.data();
  if (packed.form.mode == Mode::byte_escapes) {
    std::copy_n(list, room, escapes);
    return room;
  }
  const std::uint8_t low = packed.form.low;  // As `exponent_for`, in bytes, which vectorise.
  const std::uint8_t high = low + kEscape;
  const std::uint8_t below = std::max(packed.form.base - low, 0);
  const auto exponent = [=](std::uint8_t nibble) { return nibble + (nibble < below ? low : high); };
  for (std::size_t i = 0; i < room; ++i) escapes[i] = exponent(list[i] & 15U);
  for (std::size_t i = 0; i < room; ++i) escapes[room + i] = exponent(list[i] >> 4U);
  return 2 * room;
}

void Packer::unpack(const std::uint8_t* body, Form form, Runs raw, Stores stores,
                    const std::byte* next) {
  const Packed packed{bytes_in(raw) / 2, form};
  const std::uint32_t escapes = read_escapes(body, packed);
  std::fill_n(&escapes_[escapes], kBlockValues, 0);
  Unpacking state{body,      packed.values,
                  form.base, escapes_.data(),
                  escapes,   next != nullptr ? next : values_.data(),
                  0,         0};
  if (!whole_blocks(raw)) {
    loops_.unpack(state, values_.data(), packed.values, Stores::cached);
    scatter(values_.data(), raw, stores);
    return;
  }
  for (const Run run : raw) {
    const bool wanted = run.address != nullptr;
    loops_.unpack(state, wanted ? run.address : values_.data(), run.bytes / 2,
                  wanted ? stores : Stores::cached);
  }
}

}  // namespace tokenferry::record

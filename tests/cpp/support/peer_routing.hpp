#pragma once

#include <array>
#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "ep/dispatch_layout.hpp"
#include "ep/resolve.hpp"
#include "ep/validation.hpp"
#include "tokenferry/errors.hpp"

namespace tokenferry::testing {

/// What rank 0 makes of the counts and slots that rank 2 sends from another host, as the tests and
/// the fuzzer drive it. Rank 1 is its neighbour. Every table has just its size, for a sanitizer.
class PeerRouting {
 public:
  /// Three tokens, as rank 2 routes them to experts 0 and 1 on rank 0 and 2 on rank 1.
  static std::vector<std::int32_t> sample() {
    return {1,                                         // Relayed.
            2,  1, 1, 0, 0,  0, 2,  1, 0, 3, 0, 0, 3,  // The bins.
            0,  0, 0, 0, 1,  0, -1, 0,                 // Expert, ordinal, reply, weight.
            2,  0, 0, 0, -1, 0, 0,  0,                 //
            -1, 0, 0, 0, 0,  1, 1,  0};
  }

  /// Whether it is accepted. If so, it must lead nowhere outside the tables.
  static bool accepts(std::span<const std::byte> bytes) {
    std::vector<std::int32_t> words(1 + kBins + (kMostTokens * 8));
    if (!bytes.empty())
      std::memcpy(words.data(), bytes.data(), std::min(bytes.size(), words.size() * 4));
    const ep::Shape shape{{6, 3}, 0, 2, (words[0] & 2) != 0};
    std::array<Counted, 3> all{};
    all[2].header = {.batch = 1,
                     .placement_map = 0,
                     .format = 0,
                     .call = {},
                     .weighted = 0,
                     .by_destination = 1,
                     .relayed = static_cast<std::uint8_t>(words[0] & 1),
                     .packs = 0,
                     .parts = 1};
    std::copy_n(&words[1], kBins, all[2].counts.begin());
    const std::array headers{&std::as_const(all[0].header), &std::as_const(all[1].header),
                             &std::as_const(all[2].header)};
    try {
      ep::validate_header(shape, kMostTokens, 2, all[2].header);
      ep::check_dispatch_headers(shape, 1, headers);
      return takes_slots(shape, headers, &words[1 + kBins]);
    } catch (const Error&) {
      return false;
    }
  }

 private:
  static constexpr int kBins = 13;
  static constexpr int kMostTokens = 4;

  struct Counted {
    ep::Header header;
    std::array<std::int32_t, kBins> counts;
  };

  static bool takes_slots(const ep::Shape& shape, ep::Headers headers, const std::int32_t* words) {
    std::vector<std::byte> block;
    const auto layout = compute_layout(shape, plan::Hosts(std::vector{0, 0, 1}), 1, headers, block);
    const ep::Tables tables(shape, block.data());
    std::vector<ep::Slot> slots(tables.peers[2].tokens * 2L);
    if (!slots.empty()) std::memcpy(slots.data(), words, slots.size() * sizeof(ep::Slot));
    const std::array owners{0, 1};
    ep::validate_slots(shape, 2, headers[2]->counts(), slots,
                       std::span(owners).first(1 + headers[2]->relayed));
    tables.peers[2].slots = slots.data();

    const std::array destinations{-1, 0, 1};
    std::vector<std::int32_t> targets(3 * layout.most_tokens * 2);
    std::vector<ep::Term> replies(layout.replies_out * shape.reply_width());
    std::vector<ep::Term> relays(layout.relays * 2);
    std::vector<float> weights(layout.rows);
    const ep::ResolveArgs args{shape,
                               3 * layout.most_tokens,
                               0,
                               tables,
                               destinations.data(),
                               1,
                               nullptr,
                               targets.data(),
                               replies.data(),
                               relays.data(),
                               nullptr,
                               weights.data(),
                               weights.data(),
                               nullptr,
                               nullptr,
                               nullptr};
    for (std::int64_t item = 0; item < args.arrivals; ++item) resolve_arrival(args, item);
    const auto fetched = layout.replies_in - layout.combine.received_rows;
    for (const auto* lists : {&replies, &relays}) {
      for (const ep::Term& term : *lists) {
        if (term.row >= (term.rank == 0 ? layout.rows : fetched)) std::abort();
      }
    }
    return true;
  }
};

}  // namespace tokenferry::testing

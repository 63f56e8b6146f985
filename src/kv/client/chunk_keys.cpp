#include "kv/client/chunk_keys.hpp"

#include <algorithm>
#include <bit>
#include <iterator>
#include <type_traits>

#include "core/check.hpp"
#include "core/secret_memory.hpp"
#include "kv/client/groups.hpp"

namespace tokenferry::kv {
namespace {

static_assert(std::endian::native == std::endian::little);

using Bytes = std::vector<std::byte>;

constexpr std::int64_t kGroupedVersion = 2;

/// What a chunk's message starts with. Its tokens and its extras follow.
struct Link {
  Key root;
  Key previous{};
  std::int64_t token_bytes;
  std::int64_t extra_bytes = 0;
};
static_assert(std::has_unique_object_representations_v<Link>);

template <class Range>
void append(Bytes& out, const Range& range) {
  const auto bytes = std::as_bytes(std::span(range));
  out.insert(out.end(), bytes.begin(), bytes.end());
}

void append_number(Bytes& out, std::int64_t number) { append(out, std::span(&number, 1)); }

template <class Range>
void append_field(Bytes& out, const Range& field) {
  append_number(out, std::ssize(std::as_bytes(std::span(field))));
  append(out, field);
}

/// `start` is the position of the first of them.
void check_tokens(const char* operation, std::span<const std::int32_t> tokens, std::int64_t start) {
  std::int32_t all_bits = 0;  // A loop without an exit vectorises.
  for (const std::int32_t token : tokens) all_bits |= token;
  if (all_bits >= 0) return;
  const auto bad = std::ranges::find_if(tokens, [](auto token) { return token < 0; });
  refuse(operation, "tokens must not be negative, got ", *bad, " at position ",
         start + (bad - tokens.begin()));
}

}  // namespace

ChunkKeys::ChunkKeys(const KVStoreOptions& options, const Layout& layout)
    : chunk_tokens_(options.chunk_tokens) {
  append_field(common_, options.model);
  append_number(common_, std::ssize(layout.layers));
  for (const Layer& layer : layout.layers) append_field(common_, layer.signature);
  const auto& groups = options.groups;
  const bool grouped = groups.size() > 1 || (!groups.empty() && window_pages(groups[0]) > 0);
  const auto page_tokens = groups.empty() ? options.page_tokens : groups[0].page_tokens.value_or(0);
  for (const auto number :
       {page_tokens, options.chunk_tokens, options.shard_index, options.shard_count})
    append_number(common_, number);
  if (!grouped) return;
  append_number(common_, -kGroupedVersion);  // Where version 1 has the tenant's length.
  append_number(common_, std::ssize(groups));
  for (const LayerGroup& group : groups) {
    append_field(common_, group.layers);
    append_number(common_, group.page_tokens.value_or(0));
    append_number(common_, group.state ? -1 : window_pages(group));
  }
}

std::vector<Key> ChunkKeys::of(const char* operation, const record::Digest& naming_key,
                               std::span<const std::int32_t> tokens, const KeyScope& scope) const {
  return with_wiped_stack([&] { return chain(operation, naming_key, tokens, scope); });
}

std::vector<Key> ChunkKeys::chain(const char* operation, const record::Digest& naming_key,
                                  std::span<const std::int32_t> tokens,
                                  const KeyScope& scope) const {
  auto extra = scope.extra.begin();
  if (extra != scope.extra.end() && extra->first < 0) {
    refuse(operation, "positions in extra must not be negative, got ", extra->first);
  }
  Bytes message = common_;
  append_field(message, scope.tenant);
  const auto root = record::hmac_sha256(naming_key, message);

  std::vector<Key> keys(tokens.size() / chunk_tokens_);
  record::Sha256 sha;
  Link link{.root = root, .token_bytes = chunk_tokens_ * std::int64_t{sizeof(std::int32_t)}};
  Bytes extras;
  std::int64_t start = 0;
  for (Key& key : keys) {
    extras.clear();
    for (; extra != scope.extra.end() && extra->first < start + chunk_tokens_; ++extra) {
      if (extra->second.empty()) continue;
      append_number(extras, extra->first);
      append_field(extras, extra->second);
    }
    const auto chunk = tokens.subspan(start, chunk_tokens_);
    link.extra_bytes = std::ssize(extras);
    sha.add(std::as_bytes(std::span(&link, 1)));
    sha.add(std::as_bytes(chunk));
    if (!extras.empty()) sha.add(extras);
    link.previous = key = sha.finish();
    check_tokens(operation, chunk, start);  // Only now, when they are in the cache.
    start += chunk_tokens_;
  }
  check_tokens(operation, tokens.subspan(start), start);
  return keys;
}

}  // namespace tokenferry::kv

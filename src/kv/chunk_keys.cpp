#include "kv/chunk_keys.hpp"

#include <algorithm>
#include <bit>
#include <iterator>

#include "core/check.hpp"

namespace tokenferry::kv {
namespace {

static_assert(std::endian::native == std::endian::little);

using Bytes = std::vector<std::byte>;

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

void check_tokens(const char* operation, std::span<const std::int32_t> tokens) {
  std::int32_t all_bits = 0;  // A loop without an exit vectorises.
  for (const std::int32_t token : tokens) all_bits |= token;
  if (all_bits >= 0) return;
  const auto bad = std::ranges::find_if(tokens, [](auto token) { return token < 0; });
  refuse(operation, "tokens must not be negative, got ", *bad, " at position ",
         bad - tokens.begin());
}

}  // namespace

ChunkKeys::ChunkKeys(const record::Digest& secret, const KVStoreOptions& options,
                     const Layout& layout)
    : secret_(secret), chunk_tokens_(options.chunk_tokens) {
  append_field(common_, options.model);
  append_number(common_, std::ssize(layout.layers));
  for (const Layer& layer : layout.layers) append_field(common_, layer.signature);
  for (const auto number :
       {options.page_tokens, options.chunk_tokens, options.shard_index, options.shard_count}) {
    append_number(common_, number);
  }
}

std::vector<Key> ChunkKeys::of(const char* operation, std::span<const std::int32_t> tokens,
                               const KeyScope& scope) const {
  check_tokens(operation, tokens);
  auto extra = scope.extra.begin();
  if (extra != scope.extra.end() && extra->first < 0) {
    refuse(operation, "positions in extra must not be negative, got ", extra->first);
  }
  Bytes message = common_;
  append_field(message, scope.tenant);
  const auto tenant_key = record::hmac_sha256(secret_, std::as_bytes(std::span(scope.tenant)));
  const auto root = record::hmac_sha256(tenant_key, message);

  std::vector<Key> keys(tokens.size() / chunk_tokens_);
  record::Sha256 sha;
  Key previous{};
  Bytes extras;
  std::int64_t start = 0;
  for (Key& key : keys) {
    extras.clear();
    for (; extra != scope.extra.end() && extra->first < start + chunk_tokens_; ++extra) {
      if (extra->second.empty()) continue;
      append_number(extras, extra->first);
      append_field(extras, extra->second);
    }
    const auto chunk = std::as_bytes(tokens.subspan(start, chunk_tokens_));
    message.clear();
    append_field(message, root);
    append_field(message, previous);
    append_field(message, extras);
    append_number(message, std::ssize(chunk));
    sha.add(message);
    sha.add(chunk);
    previous = key = sha.finish();
    start += chunk_tokens_;
  }
  return keys;
}

}  // namespace tokenferry::kv

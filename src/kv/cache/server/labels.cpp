#include "kv/cache/server/labels.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <utility>

#include "core/new_file.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::size_t kLeastLabels = 1024;  // Before any is pruned.

template <class... Fields>
Key digest_of(const Fields&... fields) {
  thread_local record::Sha256 sha;
  sha.add(Encoder::of(fields...));
  return sha.finish();
}

std::optional<std::string> from_hex(std::string_view text) {
  std::string bytes;
  for (; text.size() >= 2; text.remove_prefix(2)) {
    std::uint8_t byte = 0;
    const std::array digits{text[0], text[1]};
    if (std::from_chars(digits.begin(), digits.end(), byte, 16).ptr != digits.end()) break;
    bytes.push_back(static_cast<char>(byte));
  }
  return text.empty() ? std::optional(bytes) : std::nullopt;
}

std::string line_of(const Labels::Meaning& meaning) {
  return concat(record::to_hex(meaning.digest), " ", meaning.newest_key, " ", meaning.tenant, " ",
                record::to_hex(std::as_bytes(std::span(meaning.model))), "\n");
}

std::optional<Labels::Meaning> meaning_of(const std::string& line) {
  Labels::Meaning meaning{.digest = {}, .model = {}, .tenant = {}, .used = true};
  std::string digest_text;
  std::string model_text;
  std::istringstream fields(line);
  fields >> digest_text >> meaning.newest_key >> meaning.tenant >> model_text;
  const auto digest = from_hex(digest_text);
  const auto model = from_hex(model_text);
  if (!fields || !digest || digest->size() != sizeof(Key) || !model) {
    return std::nullopt;
  }
  std::memcpy(meaning.digest.data(), digest->data(), sizeof(Key));
  meaning.model = *model;
  return meaning;
}

}  // namespace

Labels::Labels(std::optional<std::filesystem::path> file, Inventory inventory,
               KVStoreOptions::Log log)
    : file_(std::move(file)), inventory_(std::move(inventory)), log_(std::move(log)) {
  if (file_) read_file(*file_);
  prune();
}

void Labels::read_file(const std::filesystem::path& path) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line) && !file.eof();) {  // The last may be cut short.
    if (const auto meaning = meaning_of(line))
      meanings_[label_of(meaning->digest)] = std::make_shared<Meaning>(*meaning);
  }
}

std::shared_ptr<const Labels::Meaning> Labels::take(const std::string& model,
                                                    const protocol::Chunks& chunks) {
  // `smallest` is left out: it depends on packing, and either kind of store reads the other's.
  Key digest = digest_of(model, chunks.tenant);
  for (const Series& series : chunks.series)
    digest = digest_of(digest, series.format.records, series.format.sealed, series.reach);
  const std::scoped_lock lock(mutex_);
  if (meanings_.size() >= prune_at_) prune();
  const auto common = find(digest, model, chunks);
  if (chunks.newest_key >= common->newest_key) return common;
  return find(digest_of(digest, chunks.newest_key), model, chunks);
}

std::shared_ptr<Labels::Meaning> Labels::find(const Key& digest, const std::string& model,
                                              const protocol::Chunks& chunks) {
  auto& meaning = meanings_[label_of(digest)];
  if (!meaning) meaning = std::make_shared<Meaning>(Meaning{digest, model, chunks.tenant});
  if (meaning->digest != digest) refuse("cache", "another model or tenant has this one's label");
  return meaning;
}

Key Labels::labelled(Key key, const Meaning& meaning) {
  // `key_in` puts the series there, so no key can pass for that of another format.
  key[0] = key[1] = std::byte{0};
  set_label(key, label_of(meaning.digest));
  return key;
}

void Labels::use(const Meaning& meaning, std::uint32_t newest_key) {
  const std::scoped_lock lock(mutex_);
  Meaning& own = *meanings_.at(label_of(meaning.digest));
  if (std::exchange(own.used, true) && newest_key <= own.newest_key) return;
  own.newest_key = std::max(own.newest_key, newest_key);
  write(line_of(own), false);
}

void Labels::prune() {
  // A label that is idle now gains no chunk while the lock is held, so the inventory comes second.
  std::vector<Label> idle;
  for (const auto& [label, meaning] : meanings_) {
    if (meaning.use_count() == 1) idle.push_back(label);
  }
  const auto tiers = inventory_();
  for (const Label label : idle) {
    if (std::ranges::none_of(tiers, [&](const auto& tier) { return tier.second.contains(label); }))
      meanings_.erase(label);
  }
  prune_at_ = kLeastLabels + (2 * meanings_.size());
  write_all();
}

std::vector<protocol::Holding> Labels::holdings() {
  const std::scoped_lock lock(mutex_);
  const Meaning unknown{};
  std::map<std::array<std::string, 3>, Usage> sums;
  for (const auto& [tier, usages] : inventory_()) {
    for (const auto& [label, usage] : usages) {
      const auto found = meanings_.find(label);
      const Meaning& meaning = found == meanings_.end() ? unknown : *found->second;
      Usage& sum = sums[{tier, meaning.model, meaning.tenant}];
      sum = {sum.chunks + usage.chunks, sum.bytes + usage.bytes};
    }
  }
  std::vector<protocol::Holding> all;
  all.reserve(sums.size());
  for (const auto& [names, sum] : sums)
    all.push_back({names[0], names[1], names[2], sum.chunks, sum.bytes});
  return all;
}

void Labels::save(Seconds patience, bool anew) {
  if (anew) {
    const std::scoped_lock lock(mutex_);
    write_all();
  }
  writer_.done(writer_.newest(), patience);
}

void Labels::write_all() {
  std::string lines;
  for (const auto& [label, meaning] : meanings_) {
    if (meaning->used) lines += line_of(*meaning);
  }
  write(std::move(lines), true);
}

void Labels::write(std::string lines, bool anew) {
  if (!file_) return;
  writer_.submit([this, lines = std::move(lines), anew] {
    const std::string path = file_->string() + (anew ? ".new" : "");
    const int flags = O_WRONLY | O_CREAT | O_CLOEXEC | (anew ? O_TRUNC : O_APPEND);
    const FileDescriptor file(open(path.c_str(), flags, kOwnerOnly));
    errno = file.valid() ? ENOSPC : errno;  // What a short write means.
    if (file.valid() && ::write(file.get(), lines.data(), lines.size()) == std::ssize(lines) &&
        (!anew || (fsync(file.get()) == 0 && rename(path.c_str(), file_->c_str()) == 0))) {
      return;
    }
    log_(concat("cannot write ", path, ": ", std::generic_category().message(errno),
                " (after a restart, cache stats may lack names)"));
  });
}

}  // namespace tokenferry::kv

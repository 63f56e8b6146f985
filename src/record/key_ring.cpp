#include "record/key_ring.hpp"

#include <openssl/crypto.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <fstream>
#include <iterator>
#include <sstream>
#include <utility>
#include <vector>

#include "core/new_file.hpp"
#include "record/openssl.hpp"
#include "tokenferry/keys.hpp"

namespace tokenferry::record {
namespace {

constexpr std::size_t kLargestFile = std::size_t{16} << 20;

std::vector<std::string> words_of(const std::string& line) {
  std::istringstream text(line.substr(0, line.find('#')));
  return {std::istream_iterator<std::string>(text), {}};
}

std::optional<std::string> from_hex(const std::string& word) {
  std::string bytes(word.size() / 2, '\0');
  std::size_t length = 0;
  const bool read =
      OPENSSL_hexstr2buf_ex(letters(bytes.data()), bytes.size(), &length, word.c_str(), '\0') == 1;
  ERR_clear_error();
  return read && 2 * length == word.size() ? std::optional(bytes) : std::nullopt;
}

}  // namespace

KeyRing KeyRing::random() {
  KeyRing ring;
  ring.tenants_[std::nullopt] = {random_key(), {{1, random_key()}}};
  return ring;
}

KeyRing KeyRing::blank() {
  KeyRing ring;
  ring.tenants_[std::nullopt] = {Digest(), {{1, Digest()}}};
  return ring;
}

Digest KeyRing::id() const {
  return hkdf_sha256(tenants_.begin()->second.naming.value_or(Digest()), {}, "tokenferry ring");
}

Digest KeyRing::audit_key() const {
  return hkdf_sha256(tenants_.begin()->second.naming.value_or(Digest()), {}, "tokenferry audit");
}

std::uint32_t KeyRing::newest_key() const {
  std::uint32_t newest = 0;
  for (const auto& [tenant, listed] : tenants_)
    newest = std::max(newest, listed.sealing.rbegin()->first);
  return newest;
}

const char* KeyRing::add(const std::string& line) {
  const auto words = words_of(line);
  const bool naming = words[0] == "name" && words.size() == 3;
  if (!naming && (words[0] != "seal" || words.size() != 4))
    return "must be 'name TENANT KEY' or 'seal TENANT ID KEY'";
  const auto tenant = from_hex(words[1]);
  if (!tenant && words[1] != "*") return "must name the tenant by * or in hexadecimal";
  const auto bytes = from_hex(words.back());
  Digest key;
  if (!bytes || bytes->size() != key.size()) return "must end in a key of 64 hexadecimal digits";
  std::ranges::copy(std::as_bytes(std::span(*bytes)), key.begin());

  Listed& listed = tenants_[tenant];
  if (naming) return std::exchange(listed.naming, key) ? "repeats a tenant's naming key" : nullptr;
  const std::string_view number = words[2];
  std::uint32_t id = 0;
  if (std::from_chars(number.begin(), number.end(), id).ptr != number.end() || id == 0) {
    return "must have a key id from 1 to 4294967295";
  }
  return listed.sealing.emplace(id, key).second ? nullptr : "repeats a key id";
}

KeyRing KeyRing::parse(std::string_view text, const std::string& origin) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  std::istringstream lines{std::string(text)};
  KeyRing ring;
  bool started = false;
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    const auto words = words_of(line);
    if (words.empty()) continue;
    const char* problem = nullptr;
    if (std::exchange(started, true)) {
      problem = ring.add(line);
    } else if (words.size() != 2 || words[0] != "tokenferry-keys") {
      problem = "must be 'tokenferry-keys 1', in UTF-8, as tokenferry keygen writes it";
    } else if (words[1] != "1") {
      problem = "names a version of the format that this release does not know";
    }
    if (problem != nullptr) throw InvalidArgument(concat(origin, ": line ", number, " ", problem));
  }
  const auto whole = [](const auto& entry) {
    return entry.second.naming && !entry.second.sealing.empty();
  };
  if (ring.tenants_.empty() || !std::ranges::all_of(ring.tenants_, whole)) {
    throw InvalidArgument(concat(origin, ": each tenant must have a 'name' and a 'seal' line"));
  }
  return ring;
}

KeyRing KeyRing::read(const char* operation, const std::string& path) {
  const std::string origin = concat(operation, ": key_file ", path);
  std::ifstream file(path, std::ios::binary);
  std::string text(kLargestFile + 1, '\0');
  if (!file.is_open() || file.read(text.data(), std::ssize(text)).bad()) {
    throw InvalidArgument(concat(origin, ": ", std::generic_category().message(errno)));
  }
  text.resize(file.gcount());
  if (text.size() > kLargestFile) throw InvalidArgument(concat(origin, ": is over 16 MiB"));
  return parse(text, origin);
}

TenantKeys KeyRing::of(const char* operation, const std::string& tenant) const {
  auto found = tenants_.find(tenant);
  const bool derived = found == tenants_.end();
  if (derived) found = tenants_.find(std::nullopt);
  if (found == tenants_.end())
    throw AccessDenied(concat(operation, ": the key file has no keys for this tenant"));

  Sha256 sha;
  sha.add(std::as_bytes(std::span(tenant)));
  const Digest salt = sha.finish();
  const auto own = [&](const Digest& key, std::string_view purpose) {
    return derived ? hkdf_sha256(key, salt, purpose) : key;
  };
  TenantKeys keys{own(found->second.naming.value_or(Digest()), "tokenferry name"), {}};
  for (const auto& [id, key] : found->second.sealing)
    keys.sealing[id] = own(key, "tokenferry seal");
  return keys;
}

}  // namespace tokenferry::record

namespace tokenferry {

void generate_key_file(const std::string& path) {
  const std::string text =
      concat("tokenferry-keys 1\nname * ", record::to_hex(record::random_key()), "\nseal * 1 ",
             record::to_hex(record::random_key()), "\n");
  write_new_file("keygen", path, text, kOwnerOnly);
}

}  // namespace tokenferry

// The text of a key file, read and written without a copy of a key in ordinary memory.
#include <openssl/crypto.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "core/check.hpp"
#include "record/key_ring.hpp"

namespace tokenferry::record {
namespace {

using Words = std::vector<std::string_view>;
using Tenant = std::optional<std::string>;

constexpr std::array<std::string_view, 3> kRoleNames{"administrator", "worker", "auditor"};
constexpr std::string_view kBlanks = " \t\v\f";

/// Removes the start of `text`, up to and with the first of `ends`, and returns it without that.
std::string_view take_until(std::string_view& text, std::string_view ends) {
  const std::string_view start = text.substr(0, text.find_first_of(ends));
  text.remove_prefix(std::min(text.size(), start.size() + 1));
  return start;
}

std::string_view take_line(std::string_view& text) {
  const std::string_view all = text;
  const std::string_view line = take_until(text, "\r\n");
  if (all.substr(line.size()).starts_with("\r\n")) text.remove_prefix(1);
  return line;
}

Words words_of(std::string_view line) {
  Words words;
  for (line = take_until(line, "#"); !line.empty();) {
    if (const auto word = take_until(line, kBlanks); !word.empty()) words.push_back(word);
  }
  return words;
}

bool from_hex(std::string_view word, std::span<std::byte> bytes) {
  if (word.size() != 2 * bytes.size()) return false;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    const int high = OPENSSL_hexchar2int(word[2 * i]);
    const int low = OPENSSL_hexchar2int(word[(2 * i) + 1]);
    if (high < 0 || low < 0) return false;
    bytes[i] = static_cast<std::byte>((16 * high) + low);
  }
  return true;
}

std::string word_for(const Tenant& tenant) {
  if (!tenant) return "*";
  return tenant->empty() ? "-" : to_hex(std::as_bytes(std::span(*tenant)));
}

}  // namespace

std::string_view name_of(KeyRole role) { return kRoleNames.at(static_cast<std::size_t>(role)); }

class KeyParser {
 public:
  explicit KeyParser(const std::string& origin) : origin_(origin) {}

  KeyRing parse(std::string_view text) {
    if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
    for (; !text.empty(); ++line_) {
      const Words words = words_of(take_line(text));
      if (words.empty()) continue;
      require(!seen_.contains("end"), "comes after 'end'");
      if (version_ == 0) {
        read_version(words);
      } else if (version_ == 1 || words[0] == "name" || words[0] == "seal") {
        read_key(words);
      } else {
        read_setting(words);
      }
    }
    finish();
    return std::move(ring_);
  }

 private:
  void require(bool holds, const char* problem) const {
    if (!holds) throw InvalidArgument(concat(origin_, ": line ", line_, " ", problem));
  }

  [[nodiscard]] Tenant tenant_in(std::string_view word) const {
    if (word == "*") return std::nullopt;
    std::string name(word.size() / 2, '\0');
    require(
        (version_ > 1 && word == "-") || from_hex(word, std::as_writable_bytes(std::span(name))),
        "must name the tenant by * or in hexadecimal");
    return name;
  }

  [[nodiscard]] SecretKey key_in(std::string_view word) const {
    Digest key;
    require(from_hex(word, key), "must end in a key of 64 hexadecimal digits");
    return SecretKey(key);
  }

  /// No id is above the generation.
  std::uint32_t id_in(std::string_view word) {
    std::uint32_t id = 0;
    require(std::from_chars(word.begin(), word.end(), id).ptr == word.end() && id > 0,
            "must have a key id from 1 to 4294967295");
    ring_.generation_ = std::max(ring_.generation_, id);
    return id;
  }

  void read_version(const Words& words) {
    require(words.size() == 2 && words[0] == "tokenferry-keys",
            "must be 'tokenferry-keys 1' or 'tokenferry-keys 2', in UTF-8, as tokenferry keygen "
            "writes it");
    require(words[1] == "1" || words[1] == "2",
            "names a version of the format that this release does not know");
    version_ = words[1][0] - '0';
  }

  void read_key(const Words& words) {
    const bool naming = words[0] == "name" && words.size() == 3;
    require(naming || (words[0] == "seal" && words.size() == 4),
            "must be 'name TENANT KEY' or 'seal TENANT ID KEY'");
    const Tenant tenant = tenant_in(words[1]);
    const SecretKey key = key_in(words.back());
    TenantKeys& keys = ring_.tenants_[tenant];
    if (naming) {
      require(named_.insert(tenant).second, "repeats a tenant's naming key");
      keys.naming = key;
    } else {
      require(keys.sealing.emplace(id_in(words[2]), key).second, "repeats a key id");
    }
  }

  void read_setting(const Words& words) {
    const std::string_view name = words[0];
    require(name == "revoked" || std::ranges::count(kSettings, name) == 1,
            "must start with role, ring, audit, generation, revoked, name, seal or end");
    require(words.size() == (name == "end" ? 1 : 2), "has too many words, or too few");
    require(name == "revoked" || seen_.insert(name).second, "repeats an earlier line's first word");
    if (name == "role") {
      const auto* role = std::ranges::find(kRoleNames, words[1]);
      require(role != kRoleNames.end(), "must have the role administrator, worker or auditor");
      ring_.role_ = static_cast<KeyRole>(role - kRoleNames.begin());
    } else if (name == "ring") {
      ring_.id_ = key_in(words[1]);
    } else if (name == "audit") {
      ring_.audit_ = key_in(words[1]);
    } else if (name == "generation") {
      id_in(words[1]);
    } else if (name == "revoked") {
      const Tenant tenant = tenant_in(words[1]);
      require(tenant.has_value(), "must name the revoked tenant in hexadecimal");
      ring_.revoked_.insert(tenant.value_or(""));
    }
  }

  void finish() {
    const auto check = [&](bool holds, const auto&... problem) {
      if (!holds) throw InvalidArgument(concat(origin_, ": ", problem...));
    };
    check(version_ > 0, "is empty, or has only comments");
    for (const std::string_view name : kSettings)
      check(version_ == 1 || seen_.contains(name), "has no '", name, "' line; is it cut short?");
    const char* halved = "each tenant must have a 'name' and a 'seal' line";
    check(version_ > 1 || !ring_.tenants_.empty(), halved);
    for (const auto& [tenant, keys] : ring_.tenants_) {
      check(named_.contains(tenant) && !keys.sealing.empty(), halved);
      check(!tenant || !ring_.revoked_.contains(*tenant), "a revoked tenant must have no keys");
      check(ring_.role_ != KeyRole::auditor, "an auditor's file must have no tenant's keys");
      check(tenant || ring_.role_ != KeyRole::worker, "a worker's file must have no keys for *");
    }
    if (version_ == 1) ring_.derive_identity();
  }

  /// Version 2 has each of these once.
  static constexpr std::array<std::string_view, 5> kSettings{"role", "ring", "audit", "generation",
                                                             "end"};

  const std::string& origin_;
  int line_ = 1;
  int version_ = 0;
  std::set<std::string_view> seen_;
  std::set<Tenant> named_;
  KeyRing ring_;
};

KeyRing KeyRing::parse(std::string_view text, const std::string& origin) {
  return with_wiped_stack([&] { return KeyParser(origin).parse(text); });
}

SecretVector<char> KeyRing::text(std::string_view earlier) const {
  SecretVector<char> text;
  const auto add = [&](std::string_view part) {
    text.insert(text.end(), part.begin(), part.end());
  };
  const auto add_key = [&](std::string_view start, const Digest& key) {
    constexpr std::string_view kDigits = "0123456789abcdef";
    add(start);
    for (const std::byte part : key) {
      text.push_back(kDigits[std::to_integer<std::size_t>(part) / 16]);
      text.push_back(kDigits[std::to_integer<std::size_t>(part) % 16]);
    }
    add("\n");
  };
  while (!earlier.empty()) {
    const std::string_view line = take_line(earlier);
    if (const auto at = line.find('#'); at != std::string_view::npos) {
      add(line.substr(at, line.find_last_not_of(kBlanks) + 1 - at));
      add("\n");
    }
  }
  // Not `concat`, whose numbers follow the program's locale.
  add_key(concat("tokenferry-keys 2\nrole ", name_of(role_), "\nring "), id_);
  add_key("generation " + std::to_string(generation_) + "\naudit ", audit_);
  for (const std::string& tenant : revoked_) add("revoked " + word_for(tenant) + "\n");
  for (const auto& [tenant, keys] : tenants_) {
    add_key("name " + word_for(tenant) + " ", keys.naming);
    for (const auto& [id, key] : keys.sealing)
      add_key("seal " + word_for(tenant) + " " + std::to_string(id) + " ", key);
  }
  add("end\n");
  return text;
}

}  // namespace tokenferry::record

#pragma once

#include <openssl/crypto.h>

#include <charconv>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "core/check.hpp"
#include "record/key_ring.hpp"

// The lines and the files of an audit log; docs/reference/formats.md is the specification.
namespace tokenferry::observe {

inline constexpr std::size_t kLongestAuditLine = std::size_t{1} << 20;

/// What the chain needs of a line.
struct AuditLine {
  std::int64_t number = 0;
  std::string previous{};
  std::string event{};
  std::string mac = std::string(32, '0');
};

/// The secrets of a log, from a key ring's audit key.
class AuditKeys {
 public:
  AuditKeys(const char* operation, const std::string& key_file)
      : AuditKeys(record::KeyRing::read(operation, key_file)) {}
  explicit AuditKeys(const record::KeyRing& ring) {
    with_wiped_stack([&] {
      const record::Digest key = ring.audit_key();
      lines_ = record::SecretKey(record::hkdf_sha256(key, {}, "tokenferry audit line"));
      names_ = record::SecretKey(record::hkdf_sha256(key, {}, "tokenferry audit pseudonym"));
    });
  }

  [[nodiscard]] std::string pseudonym(std::string_view tenant) const {
    return tag(names_, tenant).substr(0, 16);
  }

  /// The line after `last`, which it then replaces. `members` start with the event.
  std::string write(AuditLine& last, std::string_view members) const {
    std::string text = R"({"n":)" + std::to_string(++last.number) + R"(,"prev":")" + last.mac;
    text.append("\",").append(members);
    last.mac = tag(lines_, text);
    return text.append(R"(,"mac":")").append(last.mac).append("\"}\n");
  }

  /// Nothing unless `write` has made this line, under these keys.
  [[nodiscard]] std::optional<AuditLine> read(std::string_view text) const {
    constexpr std::string_view kMac = R"(,"mac":")";
    constexpr std::size_t kTail = kMac.size() + 32 + 2;
    if (text.ends_with('\r')) text.remove_suffix(1);
    if (text.size() <= kTail) return std::nullopt;
    const auto covered = text.substr(0, text.size() - kTail);
    AuditLine line{.mac = tag(lines_, covered)};
    const std::string tail = std::string(kMac) + line.mac + "\"}";
    if (CRYPTO_memcmp(tail.data(), &text[covered.size()], kTail) != 0) return std::nullopt;
    line.previous = value_after(covered, R"("prev":")");
    line.event = value_after(covered, R"("event":")");
    const auto digits = value_after(covered, R"({"n":)");
    std::from_chars(digits.begin(), digits.end(), line.number);
    return line;
  }

 private:
  static std::string tag(const record::Digest& key, std::string_view text) {
    return record::to_hex(record::hmac_sha256(key, std::as_bytes(std::span(text)))).substr(0, 32);
  }

  static std::string_view value_after(std::string_view text, std::string_view name) {
    const auto at = text.find(name);
    if (at == std::string_view::npos) return {};
    text.remove_prefix(at + name.size());
    return text.substr(0, text.find('"'));
  }

  record::SecretKey lines_;
  record::SecretKey names_;
};

/// The full files of a log, by their numbers: `LOG.1` is the oldest.
inline std::map<std::int64_t, std::filesystem::path> rotated_files(
    const std::filesystem::path& log) {
  std::map<std::int64_t, std::filesystem::path> files;
  const std::string stem = log.filename().string() + ".";
  std::error_code error;
  for (const auto& entry :
       std::filesystem::directory_iterator(std::filesystem::absolute(log).parent_path(), error)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(stem)) continue;
    const auto digits = std::string_view(name).substr(stem.size());
    std::int32_t number = 0;
    std::from_chars(digits.begin(), digits.end(), number);
    if (number > 0 && digits == std::to_string(number)) files[number] = entry.path();
  }
  return files;
}

}  // namespace tokenferry::observe

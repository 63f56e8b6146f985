#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/check.hpp"

namespace tokenferry {

/// Looks over JSON text before a parser sees it, and stops at what would cost the parser more than
/// linear time, or much memory. Syntax is left to the parser.
///
/// A record is what a reader builds in memory at once: an item of an outermost list, or else a
/// value `record_depth` levels inside an outermost object.
class JsonLimits {
 public:
  static constexpr std::int64_t kDepth = 32;
  /// A streaming parser copies the keys above a value for each value.
  static constexpr std::int64_t kKeyBytes = 256;
  static constexpr std::int64_t kNumberBytes = 512;

  struct Options {
    std::int64_t record_depth = 0;
    std::int64_t string_bytes = 0;
    std::int64_t record_bytes = 0;
    std::int64_t record_values = 0;
    std::int64_t record_members = 0;  ///< Lists, objects and keys, which take the most memory.
  };

  explicit JsonLimits(const Options& options) : most_(options) {}

  /// Takes the next piece of the text, and returns how many of its bytes are within the limits.
  std::size_t feed(std::string_view text) {
    for (std::size_t at = 0; at < text.size(); ++at) {
      if (problem_.empty()) in_string_ ? step_in_string(text[at]) : step(text[at]);
      if (depth_ > record_depth_ && ++bytes_ > most_.record_bytes)
        fail("a record of over ", most_.record_bytes, " bytes");
      if (!problem_.empty()) return at;
    }
    return text.size();
  }

  /// What is past a limit, as the object of "has". Empty until `feed` has stopped.
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  void fail(const char* before, std::int64_t limit, const char* after) {
    if (problem_.empty()) problem_ = concat(before, limit, after);
  }

  void step_in_string(char letter) {
    in_string_ = escaped_ || letter != '"';
    escaped_ = !escaped_ && letter == '\\';
    if (in_string_ && ++string_ > most_.string_bytes)
      fail("a string of over ", most_.string_bytes, " bytes");
  }

  void step(char letter) {
    switch (letter) {
      case '"':
        in_string_ = true;
        string_ = 0;
        break;
      case '[':
      case '{':
        if (depth_ == 0) record_depth_ = letter == '[' ? 1 : most_.record_depth;
        if (depth_ == record_depth_) bytes_ = values_ = members_ = 0;
        if (++depth_ > kDepth) fail("values nested too deeply, over ", kDepth, " levels");
        count_member();
        break;
      case ']':
      case '}':
        depth_ -= depth_ > 0 ? 1 : 0;
        break;
      case ':':
        if (string_ > kKeyBytes) fail("a key of over ", kKeyBytes, " bytes");
        count_member();
        break;
      case ',':
        if (depth_ > record_depth_ && ++values_ >= most_.record_values)
          fail("a record of over ", most_.record_values, " values");
        break;
      default:
        if ((letter < '0' || letter > '9') && letter != '.') break;
        if (++digits_ > kNumberBytes) fail("a number of over ", kNumberBytes, " digits");
        return;
    }
    digits_ = 0;
  }

  void count_member() {
    if (depth_ > record_depth_ && ++members_ > most_.record_members)
      fail("a record of over ", most_.record_members, " lists, objects and keys");
  }

  Options most_;
  std::string problem_;
  std::int64_t depth_ = 0;
  std::int64_t record_depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  std::int64_t string_ = 0;  // The bytes of the last one.
  std::int64_t digits_ = 0;
  // Of the record that is open.
  std::int64_t bytes_ = 0;
  std::int64_t values_ = 0;
  std::int64_t members_ = 0;
};

}  // namespace tokenferry

#include "observe/audit_verify.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <utility>

namespace tokenferry::observe {
namespace {

/// Follows the chain through the lines of one file after another.
class ChainReader {
 public:
  explicit ChainReader(const AuditKeys& keys) : keys_(keys) {}

  /// Only the `newest` file can end in a line that a crash has cut short.
  void read(const std::filesystem::path& path, bool newest) {
    std::ifstream file;
    // Opening a named pipe would wait for a writer.
    if (std::error_code unknown; std::filesystem::is_regular_file(path, unknown))
      file.open(path, std::ios::binary);
    if (!file.is_open()) refuse("audit verify", "cannot read ", path.string(), " as a file");
    ++verdict_.files;
    file_ = path.string();
    std::string buffer(kLongestAuditLine + 1, '\0');
    for (line_ = 1; file.peek() != std::ifstream::traits_type::eof(); ++line_) {
      file.getline(buffer.data(), std::ssize(buffer));
      if (file.fail())
        refuse("audit verify", file_, ": line ", line_, " is over 1 MiB, which no entry is");
      std::string_view text(buffer.data(), file.gcount() - (file.eof() ? 0 : 1));
      if (line_ == 1 && text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
      if (text.find_first_not_of(" \t\r") != std::string_view::npos)
        take(text, newest && file.eof());
    }
    --line_;
  }

  AuditVerdict finish() {
    if (verdict_.entries == 0) {
      if (unsound_ == 0) refuse("audit verify", file_, " is empty");
      refuse("audit verify", file_, " has no entry that was made with this key file;",
             " is it an audit log, byte for byte as it was written, and is this its key file?");
    }
    if (last_.event != "close") find("unclosed", "the log ends without its closing entry");
    for (auto& [range, finding] : missing_) {
      finding.message = range.first == range.second
                            ? concat("entry ", range.first, " is missing")
                            : concat("entries ", range.first, " to ", range.second, " are missing");
      keep(std::move(finding));
    }
    verdict_.last = last_.number;
    return std::move(verdict_);
  }

 private:
  using Numbers = std::pair<std::int64_t, std::int64_t>;

  void keep(AuditFinding finding) {
    if (counts_[finding.kind]++ < AuditVerdict::kMostOfAKind)
      verdict_.findings.push_back(std::move(finding));
  }
  void find(const char* kind, std::string message) {
    keep({kind, file_, line_, std::move(message)});
  }

  void take(std::string_view text, bool unfinished) {
    const auto line = keys_.read(text);
    if (!line) {
      unfinished ? find("unclosed", "the last line is cut short")
                 : find("edited", "the line is not as it was written");
      ++unsound_;
      return;
    }
    ++verdict_.entries;
    if (line->number <= last_.number) {
      find("reordered", concat("entry ", line->number, " comes after entry ", last_.number));
      fill(line->number);
      return;
    }
    const std::int64_t skipped = line->number - last_.number - 1;
    // An edited line has been reported already, and stands for one entry.
    const bool explained = skipped <= std::exchange(unsound_, 0);
    if (skipped == 0 && line->previous != last_.mac) {
      find("edited", concat("entry ", line->number, " is from another log"));
    } else if (!explained) {
      const bool pruned = last_.number == 0 && line_ == 1;
      missing_[{last_.number + 1, line->number - 1}] = {
          pruned ? "pruned" : "removed", file_, line_, {}};
    }
    if (line->event == "open" && skipped == 0 && last_.number > 0 && last_.event != "close")
      find("unclosed", "the run before this one ended without its closing entry");
    if (line->event == "gap") find("gap", "entries were lost here, and this line counts them");
    last_ = *line;
  }

  /// An entry that seemed missing was only out of its place.
  void fill(std::int64_t number) {
    auto found = missing_.upper_bound({number, std::numeric_limits<std::int64_t>::max()});
    if (found == missing_.begin()) return;
    --found;
    if (found->first.second < number) return;
    const auto node = missing_.extract(found);
    if (node.key().first < number) missing_[{node.key().first, number - 1}] = node.mapped();
    if (node.key().second > number) missing_[{number + 1, node.key().second}] = node.mapped();
  }

  const AuditKeys& keys_;
  AuditVerdict verdict_;
  AuditLine last_;
  std::string file_;
  std::int64_t line_ = 0;
  std::int64_t unsound_ = 0;  // Lines since `last_`.
  std::map<std::string, std::size_t> counts_;
  std::map<Numbers, AuditFinding> missing_;
};

}  // namespace

AuditVerdict verify_audit(const std::string& path, const AuditKeys& keys) {
  ChainReader reader(keys);
  for (const auto& [number, file] : rotated_files(path)) reader.read(file, false);
  reader.read(path, true);
  return reader.finish();
}

}  // namespace tokenferry::observe

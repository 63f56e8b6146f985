#include "observe/audit_file.hpp"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "core/files.hpp"
#include "core/new_file.hpp"

namespace tokenferry::observe {
namespace {

FileDescriptor open_log(const std::filesystem::path& path, int flags) {
  FileDescriptor file(open(path.c_str(), flags | O_CLOEXEC, kOwnerOnly));
  if (!file.valid()) fail_system(errno, "observe: cannot open the audit log ", path.string());
  return file;
}

}  // namespace

AuditFile::AuditFile(const std::filesystem::path& path, const AuditKeys& keys,
                     std::int64_t rotate_bytes)
    : path_(std::filesystem::absolute(path)),
      keys_(keys),
      rotate_bytes_(rotate_bytes),
      // The log itself changes its name when it is full, so it cannot hold the lock.
      lock_(path_.string() + ".lock", "observe: audit_log") {
  if (!lock_.held()) {
    refuse("observe", "another process is writing the audit log ", path_.string(),
           "; give each its own");
  }
  file_ = open_log(path_, O_RDWR | O_CREAT);
  bytes_ = resume(file_, path_);
  if (const auto full = rotated_files(path_); bytes_ == 0 && !full.empty())
    resume(open_log(full.rbegin()->second, O_RDONLY), full.rbegin()->second);
  cut_bytes_ = lseek(file_.get(), 0, SEEK_END) - bytes_;
  was_closed_ = cut_bytes_ == 0 && (last_.number == 0 || last_.event == "close");
}

std::int64_t AuditFile::resume(const FileDescriptor& file, const std::filesystem::path& path) {
  const std::int64_t size = lseek(file.get(), 0, SEEK_END);
  const std::int64_t first =
      std::max<std::int64_t>(0, size - (2 * std::int64_t{kLongestAuditLine}));
  std::string tail(std::max<std::int64_t>(0, size - first), '\0');
  read_at(file, path, first, std::as_writable_bytes(std::span(tail)));
  const auto end = tail.rfind('\n');
  if (end == std::string::npos) {
    // Only a crash leaves a line unfinished. Any other file is not this one's to cut.
    if (first == 0 && (tail.empty() || tail.starts_with(R"({"n":)") || tail[0] == '\0')) return 0;
  } else {
    const auto lines = std::string_view(tail).substr(0, end);
    if (const auto line = keys_.read(lines.substr(lines.rfind('\n') + 1))) {
      last_ = *line;
      return first + static_cast<std::int64_t>(end) + 1;
    }
  }
  throw AccessDenied(concat("observe: ", path.string(), " does not end in an entry made with this",
                            " key_file; check it with tokenferry audit verify, or move it aside"));
}

void AuditFile::rotate() {
  const auto full = rotated_files(path_);
  const auto name = concat(path_.string(), ".", full.empty() ? 1 : full.rbegin()->first + 1);
  if (std::rename(path_.c_str(), name.c_str()) != 0)
    fail_system(errno, "cannot rename ", path_.string());
  file_ = FileDescriptor();  // If the next step fails, `follow_name` repeats it.
  follow_name();
}

void AuditFile::follow_name() {
  struct stat own{};
  struct stat named{};
  if (file_.valid() && fstat(file_.get(), &own) == 0 && stat(path_.c_str(), &named) == 0 &&
      own.st_ino == named.st_ino && own.st_size >= bytes_) {
    return;
  }
  auto file = open_log(path_, O_RDWR | O_CREAT);
  disturbances_ += file_.valid() ? 1 : 0;
  file_ = std::move(file);
  bytes_ = lseek(file_.get(), 0, SEEK_END);
  fsync(open_log(path_.parent_path(), O_RDONLY | O_DIRECTORY).get());
}

void AuditFile::append(std::span<const std::string> entries) {
  follow_name();
  // What a crash or a failed write has left of a line goes first.
  const auto cut = [this] {
    return lseek(file_.get(), 0, SEEK_END) <= bytes_ || ftruncate(file_.get(), bytes_) == 0;
  };
  if (!cut()) fail_system(errno, "cannot write ", path_.string());
  if (bytes_ >= rotate_bytes_) rotate();
  AuditLine last = last_;
  std::string text;
  for (const std::string& members : entries) text += keys_.write(last, members);
  try {
    write_at(file_, path_, bytes_, std::as_bytes(std::span(text)));
    sync_file(file_, path_);
  } catch (const Error&) {
    cut();
    throw;
  }
  bytes_ += std::ssize(text);
  last_ = std::move(last);
}

}  // namespace tokenferry::observe

// Key files in the file system: reading, creating, and replacing under a lock.
#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>
#include <thread>

#include "core/deadline.hpp"
#include "core/new_file.hpp"
#include "record/key_ring.hpp"

namespace tokenferry {
namespace {

namespace fs = std::filesystem;
using record::KeyRing;

constexpr std::size_t kLargestKeyFile = std::size_t{16} << 20;
constexpr Seconds kKeyLockPatience{30};
constexpr int kWriterPatienceMs = 2000;

std::string_view view_of(const SecretVector<char>& text) { return {text.data(), text.size()}; }

void check_path(const char* operation, const std::string& path) {
  if (path.find('\0') != std::string::npos)
    refuse(operation, "the path of a key file must not have a null character");
}

/// For a new name in it. Not every file system needs or knows this.
void sync_folder_of(const fs::path& path) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  fsync(FileDescriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)).get());
}

/// Only what can be read back is written.
SecretVector<char> text_to_write(const char* operation, const KeyRing& ring,
                                 std::string_view earlier = {}) {
  auto text = ring.text(earlier);
  if (text.size() > kLargestKeyFile) refuse(operation, "the key file would be over 16 MiB");
  return text;
}

void create_key_file(const char* operation, const std::string& path, const KeyRing& ring) {
  check_path(operation, path);
  write_new_file(operation, path, view_of(text_to_write(operation, ring)), kOwnerOnly);
  sync_folder_of(path);
}

/// A key file that exists.
class KeyFile {
 public:
  KeyFile(const char* operation, const std::string& path)
      : operation_(operation), path_(path), origin_(concat(operation, ": key_file ", path)) {
    check_path(operation, path);
  }

  /// It may be a pipe. A named one that has no writer after a short wait reads as empty.
  [[nodiscard]] KeyRing read() const {
    const FileDescriptor file = opened(O_RDONLY | O_NONBLOCK);
    pollfd readable{.fd = file.get(), .events = POLLIN, .revents = 0};
    poll(&readable, 1, kWriterPatienceMs);
    fcntl(file.get(), F_SETFL, 0);
    return KeyRing::parse(view_of(text_in(file)), origin_);
  }

  /// Replaces it by what `change` makes of its ring. Readers need no lock, since they see the
  /// whole old file or the whole new one.
  template <class Change>
  void update(const Change& change) {
    std::error_code failure;
    path_ = fs::canonical(path_, failure);  // A link stays one.
    if (failure) fail(failure.message());
    struct stat status{};
    const FileDescriptor file = locked(status);
    const auto old = text_in(file);
    const KeyRing ring = change(KeyRing::parse(view_of(old), origin_));
    const auto text = text_to_write(operation_, ring, view_of(old));

    // Only the holder of the lock uses this name, so a file there is what a crash left.
    const auto draft = fs::path(path_).replace_filename(
        concat(".", path_.filename().string(), ".tokenferry-draft"));
    unlink(draft.c_str());
    write_new_file(operation_, draft, view_of(text), kOwnerOnly);
    // Root may be changing a service's file.
    const bool owned =
        status.st_uid == geteuid() || lchown(draft.c_str(), status.st_uid, status.st_gid) == 0;
    if (!owned || rename(draft.c_str(), path_.c_str()) != 0) {
      const int cause = errno;
      unlink(draft.c_str());
      fail_system(cause, origin_, ": cannot replace it");
    }
    sync_folder_of(path_);
  }

 private:
  [[noreturn]] void fail(const std::string& problem) const {
    throw InvalidArgument(concat(origin_, ": ", problem));
  }

  [[nodiscard]] FileDescriptor opened(int flags) const {
    FileDescriptor file(open(path_.c_str(), flags | O_CLOEXEC));
    if (!file.valid()) fail(std::generic_category().message(errno));
    return file;
  }

  [[nodiscard]] SecretVector<char> text_in(const FileDescriptor& file) const {
    SecretVector<char> text;
    for (std::size_t size = 0; size <= kLargestKeyFile;) {
      if (size == text.size()) text.resize(std::min((2 * size) + 4096, kLargestKeyFile + 1));
      const auto count = ::read(file.get(), &text[size], text.size() - size);
      if (count < 0 && errno != EINTR) fail(std::generic_category().message(errno));
      if (count > 0) size += count;
      if (count == 0) {
        text.resize(size);
        return text;
      }
    }
    fail("is over 16 MiB");
  }

  /// The lock is on the file itself, and counts only while the path still leads to that file.
  FileDescriptor locked(struct stat& status) const {
    for (const Deadline deadline(kKeyLockPatience); !deadline.passed();) {
      if (stat(path_.c_str(), &status) == 0 && !S_ISREG(status.st_mode))
        fail("is not a regular file");
      FileDescriptor file = opened(O_RDWR);  // NFS locks no other.
      if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK) fail_system(errno, origin_, ": cannot lock it");
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
      } else if (struct stat named{}; fstat(file.get(), &status) == 0 &&
                                      stat(path_.c_str(), &named) == 0 &&
                                      named.st_ino == status.st_ino) {
        return file;
      }
    }
    throw Error(concat(origin_, ": another process has kept it locked for ",
                       kKeyLockPatience.count(), " s"));
  }

  const char* operation_;
  fs::path path_;
  std::string origin_;
};

/// Overwrites only what the administrator's file could issue again.
void issue_key_file(const char* operation, const std::string& path, const KeyRing& ring) {
  if (std::error_code unknown; !fs::exists(path, unknown)) {
    create_key_file(operation, path, ring);
    return;
  }
  KeyFile(operation, path).update([&](const KeyRing& old) {
    const auto keep = [&](const auto&... reason) {
      refuse(operation, path, " exists and ", reason..., ", so it is not overwritten");
    };
    if (old.role() != ring.role()) keep("has the role ", record::name_of(old.role()));
    if (old.id() != ring.id()) keep("is of another ring");
    if (old.generation() > ring.generation()) keep("is of the later generation ", old.generation());
    return ring;
  });
}

}  // namespace

KeyRing KeyRing::read(const char* operation, const std::string& path) {
  return KeyFile(operation, path).read();
}

void generate_key_file(const std::string& path) {
  create_key_file("keygen", path, KeyRing::random());
}

void issue_worker_key_file(const std::string& administrator, const std::string& path,
                           const std::vector<std::string>& tenants) {
  const char* operation = "keys issue";
  issue_key_file(operation, path,
                 KeyRing::read(operation, administrator).for_worker(operation, tenants));
}

void issue_auditor_key_file(const std::string& administrator, const std::string& path) {
  const char* operation = "keys issue";
  issue_key_file(operation, path, KeyRing::read(operation, administrator).for_auditor(operation));
}

void rotate_keys(const std::string& administrator,
                 const std::optional<std::vector<std::string>>& tenants) {
  const char* operation = "keys rotate";
  KeyFile(operation, administrator).update([&](const KeyRing& ring) {
    return ring.rotated(operation, tenants);
  });
}

void replace_keys(const std::string& administrator,
                  const std::optional<std::vector<std::string>>& tenants) {
  const char* operation = "keys replace";
  KeyFile(operation, administrator).update([&](const KeyRing& ring) {
    return ring.replaced(operation, tenants);
  });
}

void revoke_tenants(const std::string& administrator, const std::vector<std::string>& tenants) {
  const char* operation = "keys revoke";
  KeyFile(operation, administrator).update([&](const KeyRing& ring) {
    return ring.revoking(operation, tenants);
  });
}

KeyFileSummary describe_key_file(const std::string& path) {
  return KeyRing::read("keys show", path).summary();
}

}  // namespace tokenferry

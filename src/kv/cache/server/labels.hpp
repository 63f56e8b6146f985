#pragma once

#include <filesystem>
#include <mutex>
#include <unordered_map>

#include "core/worker.hpp"
#include "kv/cache/server/protocol.hpp"

namespace tokenferry::kv {

/// What the labels in a server's keys stand for. Any thread may call it.
///
/// A server overwrites the end of each chunk key with a label: a digest of the model, the tenant
/// and the formats. So a key alone says whose chunk it is, also after a restart, and clients
/// whose records differ never find each other's chunks.
class Labels {
 public:
  struct Meaning {
    Key digest;
    std::string model;
    std::string tenant;
    std::uint32_t newest_key = 0;  ///< That its chunks may be sealed with.
    bool used = false;             ///< Whether it may have chunks, and so belongs in the file.
  };
  using Inventory = std::function<std::map<std::string, Usages>()>;

  /// `file` keeps the meanings across restarts. A damaged one costs only the names in a report.
  Labels(std::optional<std::filesystem::path> file, Inventory inventory, KVStoreOptions::Log log);

  /// The meaning is kept while the result is. A client that lacks its tenant's newest key gets a
  /// label of its own, since it could not open what the others have sealed.
  std::shared_ptr<const Meaning> take(const std::string& model, const protocol::Chunks& chunks);
  /// The server's key for a client's key.
  static Key labelled(Key key, const Meaning& meaning);
  /// Before a transfer adds chunks under that label.
  void use(const Meaning& meaning, std::uint32_t newest_key);

  /// What each tier holds, by model and tenant.
  std::vector<protocol::Holding> holdings();
  /// Waits until the file has all labels so far. With `anew`, it is written from its start.
  void save(Seconds patience, bool anew = false);

 private:
  std::shared_ptr<Meaning> find(const Key& digest, const std::string& model,
                                const protocol::Chunks& chunks);
  void read_file(const std::filesystem::path& path);
  /// Forgets the labels that no chunk and no lease has.
  void prune();
  void write_all();
  void write(std::string lines, bool anew);

  std::optional<std::filesystem::path> file_;
  Inventory inventory_;
  KVStoreOptions::Log log_;
  std::mutex mutex_;
  std::unordered_map<Label, std::shared_ptr<Meaning>> meanings_;
  std::size_t prune_at_ = 0;
  Worker writer_;  // So that no call waits for the disk.
};

}  // namespace tokenferry::kv

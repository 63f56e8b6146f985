#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "fabric/handshake.hpp"
#include "fabric/mailboxes.hpp"

namespace tokenferry::fabric {

struct FabricOptions {
  const char* operation;  ///< Names the caller in errors.
  Settings settings;
  std::int64_t note_bytes;
  Patience patience;
};

/// How the ranks of one host trade data. In each exchange a rank fills its own outbox, tells the
/// others with a note, and reads from theirs what it needs.
///
/// Outboxes alternate between two windows. The caller must have finished writing its outbox, and
/// reading the last exchange's, before it calls `exchange`; a window is then never written while a
/// peer reads it.
class Fabric {
 public:
  Fabric(Collective& collective, const std::shared_ptr<device::Backend>& backend,
         const FabricOptions& options);
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  /// The device must have left all windows.
  ~Fabric();

  [[nodiscard]] Window::Kind kind() const { return kind_; }
  [[nodiscard]] std::int64_t window_bytes() const;

  /// Where to write for the next exchange.
  std::byte* outbox(std::int64_t bytes);

  /// Waits for all ranks. Whatever it throws ends the group.
  void exchange(const char* operation, std::span<const std::byte> note);

  /// What `rank` gave to the last exchange. The note is aligned for any integer.
  [[nodiscard]] const std::byte* note_of(int rank) const;
  [[nodiscard]] const std::byte* outbox_of(int rank) const;

  /// Throws if the group has ended.
  void check(const char* operation) const;

 private:
  Fabric(const Meeting& meeting, int rank, const std::shared_ptr<device::Backend>& backend,
         const FabricOptions& options);

  [[nodiscard]] Window::Handle handle_of(int rank) const;
  void map_new_windows(const char* operation);
  void leave(int blamed);

  std::shared_ptr<device::Backend> backend_;
  int rank_;
  int ranks_;
  Window::Kind kind_;
  std::vector<std::byte> letter_;   // A window handle, then the caller's note.
  std::vector<std::byte> letters_;  // Every rank's, from the last exchange.
  Mailboxes mailboxes_;
  int side_ = 0;                                                // Of the next exchange.
  std::array<std::shared_ptr<Window>, 2> own_;                  // What this rank writes.
  std::array<std::vector<std::shared_ptr<Window>>, 2> mapped_;  // What all know, this rank's too.
  std::optional<PeerLost> end_;
  bool apart_ = false;  // Whether any peer that maps this rank's windows is another process.
};

}  // namespace tokenferry::fabric

#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "fabric/network/admission.hpp"
#include "fabric/network/coder.hpp"
#include "fabric/network/eager.hpp"

namespace tokenferry::fabric {

/// Device memory for, or from, another rank. Both ends give the same size and the same `dtype`,
/// which tells the codec what the memory holds.
struct PeerRows {
  int rank;
  std::byte* data;
  std::int64_t bytes;
  DType dtype;
};

struct NetworkOptions {
  std::optional<Credentials> credentials{};
  /// Of a wait for the device. The collective has its own for other ranks.
  Seconds timeout{1800};
  /// The most raw bytes in a packed or sealed message, the same on all ranks. 0 suits the
  /// collective.
  std::uint32_t message_bytes = 0;
  std::vector<int> peers{};  ///< The ranks with which this one trades headers.
  /// The most bytes of rows that go with a header, the same on all ranks. By default it suits the
  /// collective and the number of ranks.
  std::optional<std::size_t> eager_bytes{};
  /// The same on all ranks. AES is faster on a CPU, but the kernels lack it.
  record::Cipher cipher = record::Cipher::chacha20_poly1305;
};

/// Moves bytes between ranks through a collective: packed on request, and sealed if the ranks have
/// credentials.
///
/// Calls block, one at a time, and ranks make them in the same order. Any failure but a refused
/// argument ends the network: later calls throw the same, and other ranks get `PeerLost`.
class Network {
 public:
  /// Collective. See `admit` for what it makes of the credentials.
  Network(const char* operation, std::shared_ptr<Collective> collective,
          std::shared_ptr<device::Backend> backend, std::unique_ptr<Coder> coder,
          const NetworkOptions& options);

  [[nodiscard]] bool sealed() const { return sealed_; }

  /// Whether a wait on the caller's thread ends with Ctrl-C.
  [[nodiscard]] bool interruptible() const { return wire_.takes_any_size(); }
  /// The most bytes of a peer's extents that go with a header.
  [[nodiscard]] std::size_t eager_bytes() const { return eager_bytes_; }

  /// Starts a call: sends each peer the header, which is in host memory and has one size on all
  /// ranks. A peer's `outgoing` extents go in the same message if they are small, behind what is
  /// queued on `stream`. Returns the bytes that those take on the wire.
  std::size_t send_header(const char* operation, std::span<const std::byte> header,
                          std::span<const PeerRows> outgoing, bool pack, Stream stream);
  /// Keeps messages moving while the caller waits for something else. UCX has no thread for that.
  void progress() { wire_.progress(); }
  /// Waits for each peer's header, and writes it at its rank's place in `all`.
  void receive_headers(const char* operation, std::span<std::byte> all);

  /// Extents between two ranks are matched in order, and empty ones are skipped. It starts behind
  /// what is queued on `stream`, and all data is in place when it returns. A rank waits only for
  /// those that it has extents with, and they must agree on `pack`.
  ///
  /// The extents that `send_header` was given must be the first ones of their ranks again. Those
  /// that went with a header are only copied into place. If the ranks refuse the call, they skip
  /// this step.
  void all_to_all(const char* operation, std::span<const PeerRows> outgoing,
                  std::span<const PeerRows> incoming, bool pack, Stream stream);

  /// Makes a call that waits on another thread fail, where the collective can.
  void cancel() { collective_->cancel(); }
  /// Frees the connections and the buffers.
  void close();

  /// What this rank has given the collective since the start. Any thread may ask, at any time.
  [[nodiscard]] std::int64_t sent_bytes() const { return wire_.bytes_sent(); }

 private:
  struct Duplex {
    Messages out;
    Messages in;
  };

  void run(const char* operation, const std::function<void()>& body);
  /// For a `body` that has the device work on the caller's extents.
  void run(const char* operation, Stream stream, const std::function<void()>& body);
  void exchange_control(const char* operation, std::span<const Part> sends,
                        std::span<const Part> receives, Content content);
  void exchange_record_headers(const char* operation);
  void exchange_rows(const char* operation, bool pack, Stream stream);

  std::shared_ptr<Collective> collective_;
  std::shared_ptr<device::Backend> backend_;
  std::shared_ptr<device::Backend> host_ = device::open_cpu();
  std::unique_ptr<Coder> coder_;
  std::unique_ptr<Coder> host_coder_ = cpu_coder(1);
  std::unique_ptr<Duplex> control_;
  std::unique_ptr<Duplex> rows_;
  std::unique_ptr<EagerMessages> eager_;
  Wire wire_;  // After the messages, so that it lets go of them before they are freed.
  Channels channels_;
  bool sealed_;
  std::size_t eager_bytes_ = 0;
  std::exception_ptr end_;
};

}  // namespace tokenferry::fabric

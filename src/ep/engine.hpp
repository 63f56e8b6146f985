#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "device/scratch.hpp"
#include "ep/census.hpp"
#include "ep/kernels.hpp"
#include "fabric/fabric.hpp"
#include "tokenferry/expert_group.hpp"

namespace tokenferry::ep {

/// What combine needs to know of a dispatch.
struct Routing {
  std::shared_ptr<const void> group;  ///< Identifies the group, and keeps nothing of it alive.
  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  Census census;
  Tensor lists;  ///< The terms of each own token's total, then of each reply.

  [[nodiscard]] Term* totals() const { return static_cast<Term*>(lists.data); }
  [[nodiscard]] Term* replies(int top_k) const { return totals() + (tokens * top_k); }
};

/// The steps of dispatch and combine, the same for every device.
class Engine {
 public:
  /// `options` has been checked, and has an allocator.
  Engine(ExpertGroupOptions options, Collective& collective,
         std::shared_ptr<device::Backend> backend, std::unique_ptr<Kernels> kernels);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] const Shape& shape() const { return shape_; }

  Batch dispatch(const TensorView& x, const TensorView& ids, const TensorView& weights,
                 Stream stream);
  Tensor combine(const TensorView& expert_out, const Batch& batch, CombineOptions options);
  void check();
  ExpertGroupStats stats();
  void close();

 private:
  class Turn;

  /// What `close` frees.
  struct Resources {
    std::unique_ptr<Kernels> kernels;
    device::Event idle;          // Passes when the device has done all that this group queued.
    device::Memory note;         // Pinned: the first bad id, this rank's note and its counts.
    device::Memory host_tables;  // Pinned.
    device::Memory device_tables;
    device::Scratch route_scratch;
    device::Scratch targets;
    std::set<std::shared_ptr<const Routing>> in_use;  // By kernels that may still be queued.
    std::unique_ptr<fabric::Fabric> fabric;
  };

  Resources& open(const char* operation);
  void drain(Stream stream);
  void send_tokens(const TensorView& x, const TensorView& ids, const TensorView& weights,
                   Stream stream);
  void receive_tokens(const TensorView& x, const Batch& batch, Stream stream);
  void trade_replies(const TensorView& expert_out, const Routing& routing, CombineOptions options);
  void trade_notes(const char* operation, const Note& mine);
  void upload_tables(Stream stream);
  [[nodiscard]] Sources sources(const TensorView& own) const;
  [[nodiscard]] BadId* first_bad() const;
  [[nodiscard]] Note* note() const;

  ExpertGroupOptions options_;
  Shape shape_;
  std::shared_ptr<device::Backend> backend_;
  std::shared_ptr<const void> identity_ = std::make_shared<char>();
  std::mutex mutex_;
  std::unique_ptr<Resources> held_;
  std::vector<const Note*> notes_;
  std::int64_t batches_ = 0;
  ExpertGroupStats stats_;
};

}  // namespace tokenferry::ep

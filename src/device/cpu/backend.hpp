#pragma once

#include <atomic>
#include <cstring>
#include <new>

#include "core/check.hpp"
#include "device/backend.hpp"

namespace tokenferry::device {

class CpuBackend : public Backend {
 public:
  [[nodiscard]] Device device() const override { return {}; }
  [[nodiscard]] int numa_node() const override { return -1; }
  PeerMemory* peer_memory() override { return nullptr; }

  Memory allocate(std::int64_t bytes) override {
    void* data = operator new(bytes, kCacheLine, std::nothrow);
    if (data == nullptr) throw Error(concat("cannot allocate ", bytes, " bytes of host memory"));
    return {static_cast<std::byte*>(data), [](std::byte* p) { operator delete(p, kCacheLine); }};
  }
  Memory allocate_pinned(std::int64_t bytes) override { return allocate(bytes); }
  Memory pin(std::byte* host, std::int64_t /*bytes*/) override { return {Memory(), host}; }

  OwnedStream make_stream() override { return {}; }
  Event make_event() override { return {}; }
  void record(const Event& /*event*/, Stream /*stream*/) override {}
  void wait(Stream /*stream*/, const Event& /*event*/) override {}
  bool passed(const Event& /*event*/) override { return true; }
  Event stamp(Stream /*stream*/) override { return {}; }
  Seconds between(const Event& /*first*/, const Event& /*second*/) override { return {}; }
  void copy(std::span<const Copy> copies, Stream /*stream*/) override {
    for (const auto& one : copies) std::memcpy(one.to, one.from, one.bytes);
  }

  void signal(std::uint32_t* flag, std::uint32_t value, Stream /*stream*/) override {
    std::atomic_ref(*flag).store(value);
  }
  void await(const std::uint32_t* /*flag*/, std::uint32_t /*value*/, Stream /*stream*/) override {}
  std::uint64_t capture(Stream /*stream*/) override { return 0; }
  void finish_all() override {}

 private:
  static constexpr std::align_val_t kCacheLine{64};
};

}  // namespace tokenferry::device

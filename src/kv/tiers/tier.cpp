#include "kv/tiers/tier.hpp"

#include <cstdio>
#include <utility>

namespace tokenferry::kv {

Tally::Tally(std::string name, KVStoreOptions::Log log)
    : name_(std::move(name)), log_(std::move(log)) {
  if (!log_)
    log_ = [](const std::string& line) {
      std::fputs(("tokenferry: " + line + "\n").c_str(), stderr);
    };
}

void Tally::fault(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  ++errors_;
  if (!quiet_.passed()) return;
  quiet_ = Deadline(Seconds(10));
  log_(concat(name_, " tier: ", cause, " (error ", errors_, "; it costs only misses)"));
}

TierStats Tally::stats() const {
  const std::scoped_lock lock(mutex_);
  return {.written_chunks = written,
          .unwritten_chunks = unwritten,
          .loaded_chunks = loaded,
          .errors = errors_};
}

void Tally::reset() {
  const std::scoped_lock lock(mutex_);
  written = unwritten = loaded = errors_ = 0;
}

}  // namespace tokenferry::kv

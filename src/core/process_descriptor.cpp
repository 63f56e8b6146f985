#include "core/process_descriptor.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <utility>

#include "core/fork_guard.hpp"

namespace tokenferry {
namespace {

struct ProcessDescriptors {
  std::mutex mutex;
  std::set<int*> numbers;

  static ProcessDescriptors& all() {
    static auto* const shared = new ProcessDescriptors();
    return *shared;
  }

  static void close_in_child() {
    for (int* number : all().numbers) close(std::exchange(*number, -1));
  }
};

[[maybe_unused]] const int kClosesInChild =
    pthread_atfork(nullptr, nullptr, ProcessDescriptors::close_in_child);

}  // namespace

ProcessDescriptor::ProcessDescriptor(const std::function<int()>& open) {
  const ForkGuard guard;
  const std::scoped_lock lock(ProcessDescriptors::all().mutex);
  ProcessDescriptors::all().numbers.insert(&number_);
  number_ = open();
}

void ProcessDescriptor::close() {
  const ForkGuard guard;
  const std::scoped_lock lock(ProcessDescriptors::all().mutex);
  ProcessDescriptors::all().numbers.erase(&number_);
  if (valid()) ::close(std::exchange(number_, -1));
}

}  // namespace tokenferry

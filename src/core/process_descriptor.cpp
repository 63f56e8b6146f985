#include "core/process_descriptor.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <utility>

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
    all().mutex.unlock();
  }
};

}  // namespace

ProcessDescriptor::ProcessDescriptor(const std::function<int()>& open) {
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] { ProcessDescriptors::all().mutex.lock(); },
      [] { ProcessDescriptors::all().mutex.unlock(); }, ProcessDescriptors::close_in_child);
  const std::scoped_lock lock(ProcessDescriptors::all().mutex);
  ProcessDescriptors::all().numbers.insert(&number_);
  number_ = open();
}

void ProcessDescriptor::close() {
  const std::scoped_lock lock(ProcessDescriptors::all().mutex);
  ProcessDescriptors::all().numbers.erase(&number_);
  if (valid()) ::close(std::exchange(number_, -1));
}

}  // namespace tokenferry

#include "observe/trace.hpp"

#include <algorithm>
#include <utility>

#include "core/files.hpp"
#include "core/new_file.hpp"

namespace tokenferry::observe {
namespace {

constexpr std::size_t kLongestTracedName = 256;
constexpr std::size_t kMostLanes = 64;

void add_counts(std::vector<std::int64_t>& total, const std::vector<std::int64_t>& more) {
  total.resize(more.size());
  std::ranges::transform(total, more, total.begin(), std::plus());
}

}  // namespace

Trace::Trace(std::string path, int rank)
    : path_(std::move(path)),
      lock_(path_, "observe: trace"),
      file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, kOwnerOnly)),
      rank_(rank),
      epoch_(std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch()),
      slots_due_(Clock::now()) {
  if (!lock_.held())
    refuse("observe", "another process is writing the trace ", path_, "; put {pid} in its name");
  if (!file_.valid() || ftruncate(file_.get(), 0) != 0)
    fail_system(errno, "observe: cannot write the trace ", path_);
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const auto about =
      Members().add("version", 1).add("rank", rank).add("host", ascii_only(host.data()));
  write(Members().add("ph", "M").add("name", "tokenferry").add("pid", rank).add("args", about));
  const auto name = Members().add("name", concat("rank ", rank));
  write(Members().add("ph", "M").add("name", "process_name").add("pid", rank).add("args", name));
  instant("observer", "start", Clock::now(), {});
}

void Trace::write(const Members& event) {
  if (!file_.valid()) return;
  text_.append(std::exchange(separator_, ",\n")).append("{").append(event.text()).append("}");
}

void Trace::instant(const char* category, std::string_view name, Time time,
                    const Members& details) {
  Members event;
  event.add("ph", "i").add("cat", category).add("name", name).add("s", "p").add("pid", rank_);
  write(event.add("tid", 0).add("ts", epoch_ + time.time_since_epoch()).add("args", details));
}

void Trace::span(const std::string& category, std::string_view name, Time begin, Time end,
                 const Members& details) {
  auto& lanes = lanes_[category];
  auto lane = std::ranges::find_if(lanes, [&](const Lane& one) { return one.end <= begin; });
  if (lane == lanes.end() && lanes.size() == kMostLanes) --lane;
  if (lane == lanes.end()) {
    lane = lanes.insert(lane, {++threads_, end});
    Members label;
    label.add("ph", "M").add("name", "thread_name").add("pid", rank_).add("tid", lane->thread);
    write(label.add("args", Members().add("name", category)));
  }
  lane->end = std::max(begin, end);
  Members event;
  event.add("ph", "X").add("cat", category).add("name", name).add("pid", rank_);
  event.add("tid", lane->thread).add("ts", epoch_ + begin.time_since_epoch());
  event.add("dur", end - begin);
  write(details.text().empty() ? event : event.add("args", details));
}

void Trace::take(const Event& event) {
  std::visit(
      [&](const auto& body) {
        if constexpr (requires { add(body, event.time); }) add(body, event.time);
      },
      event.body);
}

void Trace::add(const Joined& joined, Time time) {
  const Group& group = *joined.group;
  Members details;
  details.add("group", group.id).add("rank", group.rank).add("hosts", group.hosts);
  details.add("device", group.device).add("experts", group.experts);
  instant("group", "join", time, details.add("through_host", group.through_host));
}

void Trace::add(const Left& left, Time time) {
  write_slots(time);
  auto details = Members().add("group", left.group->id);
  if (!left.cause.empty()) details.add("cause", ascii_only(left.cause));
  instant("group", "leave", time, details);
}

void Trace::add(const ExpertCall& call, Time /*time*/) {
  auto details = Members().add("group", call.group->id).add("call", call.call);
  details.add("tokens", call.tokens);
  if (!call.received.empty()) {
    details.add("received", call.received).add("network_bytes", call.network_bytes);
    details.add("waited_us", call.waited).add("network_us", call.network);
    details.add("local_us", call.local());
    details.add("traded_us", call.agreed - call.start.begin.time);
    // The hosts can agree long before a device has the rows, which the other devices then wait for.
    if (call.start.end.stamp) details.add("lag_us", call.start.end.time - call.agreed);
  }
  span("exchange", call.name, call.start.begin.time, call.received_at(), details);
  const std::string name = call.name;
  span("exposed", name + " start", call.start.begin.time, call.start.end.time);
  span("exposed", name + " finish", call.finish.begin.time, call.finish.end.time);
  if (call.slots.empty()) return;
  Slots& slots = slots_[call.group->id];
  add_counts(slots.by_expert, call.slots);
  add_counts(slots.by_rank, call.rank_slots);
  slots.placed = slots.placed || call.placed;
}

void Trace::add(const Transfer& transfer, Time /*time*/) {
  auto details = Members().add("tenant", shortened(transfer.tenant, kLongestTracedName));
  details.add("tokens", transfer.tokens).add("bytes", transfer.bytes);
  details.add("stored_bytes", transfer.stored_bytes).add("disk_bytes", transfer.disk_bytes);
  details.add("remote_bytes", transfer.remote_bytes).add("device", transfer.device);
  if (transfer.error != nullptr) details.add("error", transfer.error);
  span("transfer", transfer.name, transfer.moving(), transfer.ended, details);
}

void Trace::add(const Lookup& lookup, Time /*time*/) {
  auto details = Members().add("tenant", shortened(lookup.tenant, kLongestTracedName));
  details.add("tokens", lookup.tokens).add("hit_tokens", lookup.hit_tokens);
  span("exposed", "lookup", lookup.call.begin.time, lookup.call.end.time, details);
}

void Trace::add(const Wait& wait, Time /*time*/) {
  span("exposed", std::string(wait.name) + " wait", wait.call.begin.time, wait.call.end.time);
}

void Trace::add(const Served& served, Time /*time*/) {
  Members details;
  for (const auto& [name, count] : served.counts) details.add(name, count);
  span("serving", served.name, served.begin, served.end, details);
}

void Trace::add(const Alert& alert, Time time) {
  const auto subject = shortened(alert.subject, kLongestTracedName);
  instant("alert", alert.kind, time,
          Members().add("subject", subject).add("message", alert.message));
}

void Trace::write_slots(Time time) {
  for (const auto& [group, slots] : std::exchange(slots_, {})) {
    auto details = Members().add("group", group).add("slots", slots.by_expert);
    details.add("rank_slots", slots.by_rank).add("placed", slots.placed);
    instant("group", "experts", time, details);
  }
  slots_due_ = time + std::chrono::seconds(1);
}

void Trace::tick(Time now) {
  if (!file_.valid()) return;
  if (now >= slots_due_) write_slots(now);
  const std::string text = std::exchange(text_, {});
  try {
    write_at(file_, path_, written_, std::as_bytes(std::span(text)));
  } catch (const Error&) {
    file_ = FileDescriptor();
    throw;
  }
  written_ += std::ssize(text);
}

void Trace::close(std::int64_t dropped) {
  const Time now = Clock::now();
  write_slots(now);
  instant("observer", "stop", now, Members().add("dropped", dropped));
  text_ += "\n]\n";
  tick(now);
}

}  // namespace tokenferry::observe

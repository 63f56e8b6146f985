#include "observe/audit.hpp"

#include <algorithm>
#include <ctime>
#include <utility>

namespace tokenferry::observe {
namespace {

/// RFC 3339, in UTC.
std::string date_of(Time time) {
  const auto wall = std::chrono::system_clock::now() - (Clock::now() - time);
  const auto count = std::chrono::floor<std::chrono::milliseconds>(wall).time_since_epoch().count();
  const std::time_t seconds = count / 1000;
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%T.", gmtime_r(&seconds, &parts));
  return text.data() + std::to_string(1000 + (count % 1000)).substr(1) + "Z";
}

Members entry_of(const char* event, Time time) {
  return Members().add("event", event).add("time", date_of(time));
}

}  // namespace

Audit::Audit(const AuditOptions& options, int rank)
    : options_(options),
      keys_("observe", options.key_file),
      file_(options.path, keys_, options.rotate_bytes) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  auto entry =
      entry_of("open", Clock::now()).add("version", 1).add("host", ascii_only(host.data()));
  entry.add("process", getpid()).add("user", getuid()).add("rank", rank);
  opening_ = entry.add("was_closed", file_.was_closed()).add("cut_bytes", file_.cut_bytes()).text();
  try {
    write();
  } catch (const Error&) {
    if (options_.lossless) throw;
  }
}

void Audit::take(const Event& event) {
  std::visit(
      [&](const auto& body) {
        if constexpr (requires { record_event(body, event.time); }) record_event(body, event.time);
      },
      event.body);
}

void Audit::record_event(const Joined& joined, Time time) {
  const Group& group = *joined.group;
  auto entry = entry_of("join", time).add("group", group.id).add("rank", group.rank);
  enter(entry.add("hosts", group.hosts).add("device", group.device).add("sealed", group.sealed));
}

void Audit::record_event(const Left& left, Time time) {
  enter_sums(Time::max(), time);
  auto entry = entry_of("leave", time).add("group", left.group->id);
  enter(left.cause.empty() ? entry : entry.add("cause", ascii_only(left.cause)));
}

void Audit::record_event(const Handshake& handshake, Time time) {
  auto entry = entry_of("handshake", time).add("rank", handshake.rank).add("peer", handshake.peer);
  entry.add("certificate", ascii_only(handshake.certificate));
  enter(entry.add("sha256", handshake.fingerprint));
}

void Audit::record_event(const ExpertCall& call, Time time) {
  Sum& sum = sums_.try_emplace(call.group->id, Sum{time}).first->second;
  ++sum.calls;
  sum.tokens += call.name == std::string_view("dispatch") ? call.tokens : 0;
  sum.network_bytes += call.network_bytes;
  sum.received.resize(std::max(sum.received.size(), call.received.size()));
  std::ranges::transform(call.received, sum.received, sum.received.begin(), std::plus());
}

void Audit::enter_sums(Time begun, Time now) {
  std::erase_if(sums_, [&](const auto& one) {
    const auto& [group, sum] = one;
    if (sum.since > begun) return false;
    auto entry = entry_of("exchange", now).add("group", group).add("since", date_of(sum.since));
    entry.add("calls", sum.calls).add("token_count", sum.tokens).add("received", sum.received);
    enter(entry.add("network_bytes", sum.network_bytes));
    return true;
  });
}

void Audit::record_event(const Transfer& transfer, Time time) {
  auto entry = entry_of(transfer.name, time).add("tenant", keys_.pseudonym(transfer.tenant));
  entry.add("device", transfer.device).add("token_count", transfer.tokens);
  entry.add("bytes", transfer.bytes);
  if (transfer.disk_bytes > 0) entry.add("disk_bytes", transfer.disk_bytes);
  if (transfer.remote_bytes > 0) entry.add("remote_bytes", transfer.remote_bytes);
  enter(transfer.error == nullptr ? entry : entry.add("error", transfer.error));
}

void Audit::record_event(const Written& written, Time time) {
  auto entry = entry_of("write", time).add("tenant", keys_.pseudonym(written.tenant));
  enter(entry.add("tier", written.tier).add("chunks", written.chunks).add("bytes", written.bytes));
}

void Audit::record_event(const Reset& /*reset*/, Time time) { enter(entry_of("reset", time)); }

void Audit::record_event(const Dropped& dropped, Time time) {
  auto entry = entry_of("drop", time).add("tenant", keys_.pseudonym(dropped.tenant));
  for (const auto& [name, count] : dropped.counts) entry.add(name, count);
  enter(entry.add("complete", dropped.complete));
}

void Audit::record_event(const Lookup& lookup, Time time) {
  auto entry = entry_of("lookup", time).add("tenant", keys_.pseudonym(lookup.tenant));
  enter(entry.add("token_count", lookup.tokens).add("hit_count", lookup.hit_tokens));
}

void Audit::record_event(const Refusal& refusal, Time time) {
  auto entry = entry_of("refusal", time).add("kind", refusal.kind);
  entry.add("operation", refusal.operation);
  enter(refusal.tenant ? entry.add("tenant", keys_.pseudonym(*refusal.tenant))
                       : entry.add("cause", ascii_only(refusal.cause)));
}

void Audit::record_event(const KeyEvent& key, Time time) {
  auto entry = entry_of("key", time).add("action", key.action);
  if (key.tenant) entry.add("tenant", keys_.pseudonym(*key.tenant));
  enter(key.ring.empty() ? entry : entry.add("ring", key.ring));
}

void Audit::record_event(const Alert& alert, Time time) {
  auto entry = entry_of("alert", time).add("kind", alert.kind);
  alert.of_tenant ? entry.add("tenant", keys_.pseudonym(alert.subject))
                  : entry.add("subject", alert.subject);
  enter(entry.add("message", alert.message));
}

void Audit::lose(std::int64_t count) { lost_ += count; }

void Audit::write() {
  std::vector<std::string> own;
  if (!opening_.empty()) own.push_back(opening_);
  if (lost_ > lost_told_)
    own.push_back(entry_of("gap", Clock::now()).add("lost", lost_ - lost_told_).text());
  waiting_.insert(waiting_.begin(), own.begin(), own.end());
  if (waiting_.empty()) return;
  try {
    file_.append(waiting_);
  } catch (const Error&) {
    waiting_.erase(waiting_.begin(), waiting_.begin() + std::ssize(own));
    if (!options_.lossless) lose(std::ssize(std::exchange(waiting_, {})));
    throw;
  }
  waiting_.clear();
  opening_.clear();
  lost_told_ = lost_;
}

void Audit::tick(Time now) {
  enter_sums(now - std::chrono::round<Clock::duration>(options_.interval), now);
  write();
}

void Audit::close() {
  enter_sums(Time::max(), Clock::now());
  enter(entry_of("close", Clock::now()));
  try {
    write();
  } catch (const Error& error) {
    throw Error(concat("observe: ", lost_ - lost_told_ + std::ssize(waiting_),
                       " audit entries are lost: ", error.what()));
  }
}

}  // namespace tokenferry::observe

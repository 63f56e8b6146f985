#include "fabric/network/admission.hpp"

#include <algorithm>
#include <map>
#include <string>

#include "fabric/network/tls.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::fabric {
namespace {

/// More than OpenSSL takes for a chain of certificates.
constexpr std::uint32_t kLongestText = 128 << 10;
constexpr std::size_t kLongestReason = 1024;

/// The first byte of a report. Of several faults the highest is shown, as the cause of the others.
enum Status : char { kReady = '0', kBrokenOff, kRefused, kNoCredentials, kUnusable };

using Texts = std::vector<std::string>;

/// Sends a text to each rank, and returns each rank's.
Texts swap_texts(const char* operation, Wire& wire, Texts mine) {
  std::vector<Part> sends;
  std::vector<Part> receives;
  const auto add = [&](std::vector<Part>& parts, int rank, auto items) {
    if (rank != wire.rank() && !items.empty())
      parts.push_back({rank, std::as_writable_bytes(items)});
  };
  std::vector<std::uint32_t> my_sizes(wire.size());
  std::vector<std::uint32_t> their_sizes(wire.size());
  for (int rank = 0; rank < wire.size(); ++rank) {
    my_sizes[rank] = static_cast<std::uint32_t>(mine[rank].size());
    add(sends, rank, std::span(my_sizes).subspan(rank, 1));
    add(receives, rank, std::span(their_sizes).subspan(rank, 1));
  }
  wire.move_control(sends, receives);

  sends.clear();
  receives.clear();
  Texts theirs(wire.size());
  for (int rank = 0; rank < wire.size(); ++rank) {
    if (their_sizes[rank] > kLongestText) {
      throw IntegrityError(concat(operation, ": a greeting must have at most ", kLongestText,
                                  " bytes, but rank ", rank, "'s has ", their_sizes[rank]));
    }
    theirs[rank].resize(their_sizes[rank]);
    add(sends, rank, std::span(mine[rank]));
    add(receives, rank, std::span(theirs[rank]));
  }
  wire.move_control(sends, receives);
  theirs[wire.rank()] = mine[wire.rank()];
  return theirs;
}

/// How a rank fares: a `Status`, and the rest of the sentence "rank 3 ...".
std::string report(Status status, std::string reason = {}) {
  // Reports are not authenticated, and end up on terminals.
  reason.resize(std::min(reason.size(), kLongestReason));
  std::ranges::replace_if(reason, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return static_cast<char>(status) + reason;
}

/// Anything unknown is a fault.
Status status_of(const std::string& report) {
  const bool known = !report.empty() && report[0] >= kReady && report[0] <= kUnusable;
  return known ? static_cast<Status>(report[0]) : kBrokenOff;
}

void deny_on_fault(const char* operation, const Texts& reports) {
  const auto worst = std::ranges::max_element(reports, {}, status_of);
  if (status_of(*worst) == kReady) return;
  const std::string reason = worst->size() > 1 ? worst->substr(1) : "gives no reason for failing";
  throw AccessDenied(
      concat(operation, ": rank ", worst - reports.begin(), " ", report(kReady, reason).substr(1)));
}

/// Runs every handshake to its end, whatever becomes of the others.
std::map<int, TlsSession> shake_hands(const char* operation, Wire& wire,
                                      const TlsContext& context) {
  std::map<int, TlsSession> sessions;
  for (int rank = 0; rank < wire.size(); ++rank) {
    if (rank != wire.rank()) sessions.try_emplace(rank, context, wire.rank() < rank);
  }
  Texts texts(wire.size());
  for (int flight = 0; flight <= TlsSession::kFlights; ++flight) {
    if (flight > 0) texts = swap_texts(operation, wire, std::move(texts));
    for (auto& [rank, session] : sessions) texts[rank] = session.step(texts[rank]);
  }
  return sessions;
}

std::string verdict(const std::map<int, TlsSession>& sessions) {
  for (const auto& [rank, session] : sessions) {
    if (const std::string reason = session.refusal(); !reason.empty())
      return report(kRefused, concat("refuses the certificate of rank ", rank, ": ", reason));
  }
  for (const auto& [rank, session] : sessions) {
    if (!session.complete())
      return report(kBrokenOff, concat("cannot verify rank ", rank, ": ", session.failure()));
  }
  return report(kReady);
}

}  // namespace

Channels admit(const char* operation, Wire& wire, const std::optional<Credentials>& credentials) {
  Channels channels;
  for (int rank = 0; rank < wire.size(); ++rank) {
    channels.out.push_back({wire.rank(), rank, std::nullopt});
    channels.in.push_back({rank, wire.rank(), std::nullopt});
  }

  TlsContext context;
  std::string hello = report(kNoCredentials, "has no credentials, but other ranks have");
  try {
    if (credentials) {
      context = load_credentials(*credentials);
      hello = report(kReady);
    }
  } catch (const Error& error) {
    hello = report(kUnusable, error.what());
  }
  // A rank's own report never crosses the wire, so no peer can talk it out of a check.
  const Texts hellos = swap_texts(operation, wire, Texts(wire.size(), hello));
  if (std::ranges::count(hellos, kNoCredentials, status_of) == wire.size()) return channels;
  deny_on_fault(operation, hellos);

  const auto sessions = shake_hands(operation, wire, context);
  deny_on_fault(operation, swap_texts(operation, wire, Texts(wire.size(), verdict(sessions))));
  for (const auto& [rank, session] : sessions) {
    channels.out[rank].key = session.key(wire.rank(), rank);
    channels.in[rank].key = session.key(rank, wire.rank());
    if (!observe::on()) continue;
    const auto [subject, fingerprint] = session.peer();
    observe::post({observe::Handshake{wire.rank(), rank, subject, record::to_hex(fingerprint)}});
  }
  return channels;
}

}  // namespace tokenferry::fabric

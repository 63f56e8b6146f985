#include "fabric/network/messages.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "record/codec.hpp"

namespace tokenferry::fabric {
namespace {

using record::Header;
using record::kSegmentBytes;

std::uint32_t raw_bytes_of(const Extent& extent) {
  return static_cast<std::uint32_t>(extent.part.bytes.size());
}

std::uint32_t segments_of(const Extent& extent) {
  return static_cast<std::uint32_t>(divide_up(raw_bytes_of(extent), kSegmentBytes));
}

/// Moves the channel on to the key of its next record.
void update_key(Channel& channel) {
  for (; channel.key && channel.key_updates < channel.serial / kRecordsPerKey;
       ++channel.key_updates) {
    channel.key = with_wiped_stack([&old = *channel.key] {
      return record::SecretKey(record::hkdf_sha256(old, {}, "tokenferry key update"));
    });
  }
}

/// Without its key, which stays off the stack.
record::SealContext next_context(Channel& channel, Content content, const Extent& extent) {
  record::SealContext context{};
  Header& header = context.identity.header;
  header.codec = extent.packed ? record::Codec::bfloat16 : record::Codec::none;
  header.record_bytes = largest_record(raw_bytes_of(extent));
  header.raw_bytes = raw_bytes_of(extent);
  header.serial = channel.serial++;
  const std::array ends{channel.sender, channel.receiver};
  std::memcpy(context.identity.chunk_key, ends.data(), sizeof ends);
  context.identity.layer = static_cast<std::uint32_t>(content);
  if (channel.key) header.cipher = channel.cipher;
  header.version = record::version_for(header.cipher);
  return context;
}

/// The extents of each round. An extent's round is its start among its rank's bytes, over `most`.
std::vector<std::vector<Extent>> split(std::span<const Extent> extents, std::size_t ranks,
                                       std::size_t most) {
  std::vector<std::vector<Extent>> rounds;
  std::vector<std::size_t> starts(ranks);
  for (const auto& [part, packed] : extents) {
    for (auto rest = part.bytes; !rest.empty();) {
      const std::size_t bytes = std::min(most, rest.size());
      const std::size_t round = starts[part.rank] / most;
      if (round == rounds.size()) rounds.emplace_back();
      rounds[round].push_back({{part.rank, rest.first(bytes)}, packed});
      starts[part.rank] += bytes;
      rest = rest.subspan(bytes);
    }
  }
  return rounds;
}

}  // namespace

std::uint32_t largest_record(std::size_t raw_bytes) {
  const auto bytes = static_cast<std::uint32_t>(raw_bytes);
  return record::entry_at(static_cast<std::uint32_t>(divide_up(bytes, kSegmentBytes))) +
         record::whole_units(bytes);
}

void throw_unopened(const char* operation, int sender) {
  throw IntegrityError(concat(operation, ": a message from rank ", sender,
                              " fails its check: it was altered, replayed, reordered or cut"));
}

Messages::Messages(device::Backend& backend, std::optional<MemoryKind> memory_kind,
                   std::uint32_t most_raw_bytes)
    : most_raw_bytes_(most_raw_bytes),
      context_buffer_(backend, MemoryKind::keys),
      task_buffer_(backend, MemoryKind::host) {
  if (memory_kind) record_buffer_.emplace(backend, *memory_kind);
}

void Messages::cut(std::span<const Extent> extents, std::span<Channel> channels, Content content) {
  const auto rounds = split(extents, channels.size(), most_raw_bytes_);
  messages_.clear();
  rounds_.clear();
  std::size_t segments = 0;
  std::size_t bytes = 0;
  for (const auto& round : rounds) {
    for (const Extent& extent : round) {
      messages_.push_back({extent, nullptr, {}});
      segments += segments_of(extent);
      bytes += largest_record(raw_bytes_of(extent));
    }
  }
  auto rest = std::span(messages_);
  for (const auto& round : rounds) {
    rounds_.push_back(rest.first(round.size()));
    rest = rest.subspan(round.size());
  }

  tasks_ = task_buffer_.reserve<SegmentTask>(segments);
  SegmentTask* task = tasks_.data();
  record::SealContext* context =
      context_buffer_.reserve<record::SealContext>(messages_.size()).data();
  std::byte* start = record_buffer_ ? record_buffer_->reserve(bytes).data() : nullptr;
  for (Message& message : messages_) {
    const Extent& extent = message.extent;
    Channel& channel = channels[extent.part.rank];
    update_key(channel);
    *context = next_context(channel, content, extent);
    if (channel.key) std::memcpy(context->key, channel.key->bytes().data(), sizeof context->key);
    message.context = context++;
    message.tasks = {task, segments_of(extent)};
    for (std::uint32_t number = 0; number < message.tasks.size(); ++number) {
      const std::uint32_t at = number * kSegmentBytes;
      const std::uint32_t raw_bytes = std::min(kSegmentBytes, raw_bytes_of(extent) - at);
      *task++ = {.form = record::raw_form(raw_bytes),
                 .context = message.context,
                 .record = start,
                 .raw = extent.part.bytes.data() + at,
                 .raw_bytes = raw_bytes,
                 .number = number,
                 .packed = extent.packed,
                 .failed = false};
    }
    if (start != nullptr) start += largest_record(raw_bytes_of(extent));
  }
  arrange();
}

void Messages::arrange() {
  std::vector<record::Form> forms;
  for (const Message& message : messages_) {
    forms.clear();
    for (const SegmentTask& task : message.tasks) forms.push_back(task.form);
    message.header().record_bytes = record::arrange(forms.data(), segments_of(message.extent));
    for (SegmentTask& task : message.tasks) task.form = forms[task.number];
  }
}

std::vector<std::vector<Header>> Messages::headers(int ranks) const {
  std::vector<std::vector<Header>> all(ranks);
  for (const Message& message : messages_)
    all[message.extent.part.rank].push_back(message.header());
  return all;
}

bool Messages::Message::accept(const Header& theirs) const {
  Header expected = header();
  expected.record_bytes = theirs.record_bytes;
  const bool possible = theirs.record_bytes % record::kUnit == 0 &&
                        theirs.record_bytes > record::entry_at(segments_of(extent)) &&
                        theirs.record_bytes <= largest_record(raw_bytes_of(extent));
  if (!possible || !std::ranges::equal(std::as_bytes(std::span(&theirs, 1)),
                                       std::as_bytes(std::span(&expected, 1)))) {
    return false;
  }
  header() = expected;
  return true;
}

void Messages::Message::move_to_front_of(std::span<std::byte>& bytes) const {
  for (SegmentTask& task : tasks) task.record = bytes.data();
  bytes = bytes.subspan(header().record_bytes);
}

std::optional<int> Messages::accept(const std::vector<std::vector<Header>>& headers) {
  std::vector<std::size_t> taken(headers.size());
  for (const Message& message : messages_) {
    const int rank = message.extent.part.rank;
    if (!message.accept(headers[rank].at(taken[rank]++))) return rank;
  }
  return std::nullopt;
}

void Messages::place_in(std::span<std::span<std::byte>> room) {
  for (const Message& message : messages_) {
    auto& bytes = room[message.extent.part.rank];
    std::memcpy(bytes.data(), &message.header(), sizeof(Header));
    message.move_to_front_of(bytes);
  }
}

std::optional<int> Messages::find_in(std::span<std::span<std::byte>> unread) {
  for (const Message& message : messages_) {
    const int rank = message.extent.part.rank;
    Header theirs{};
    if (unread[rank].size() < sizeof theirs) return rank;
    std::memcpy(&theirs, unread[rank].data(), sizeof theirs);
    if (!message.accept(theirs) || theirs.record_bytes > unread[rank].size()) return rank;
    message.move_to_front_of(unread[rank]);
  }
  return std::nullopt;
}

std::vector<Collective::Part> Messages::parts(std::size_t round) const {
  std::vector<Collective::Part> parts;
  if (round >= rounds()) return parts;
  for (const Message& message : rounds_[round]) {
    const std::span whole(message.tasks.front().record, message.header().record_bytes);
    parts.push_back({message.extent.part.rank, whole.subspan(sizeof(Header))});
  }
  return parts;
}

std::span<SegmentTask> Messages::tasks(std::size_t round) const {
  if (round >= rounds()) return {};
  const auto last = rounds_[round].back().tasks;
  return {rounds_[round].front().tasks.data(), last.data() + last.size()};
}

std::optional<int> Messages::failure() const {
  for (const Message& message : messages_) {
    if (std::ranges::any_of(message.tasks, &SegmentTask::failed)) return message.extent.part.rank;
  }
  return std::nullopt;
}

}  // namespace tokenferry::fabric

#pragma once

#include "ep/rig.hpp"

namespace tokenferry::ep {

/// The tensors of DeepEP's low-latency calls, passed as its interface in Python passes them.
struct PaddedCalls {
  enum class Format : std::uint8_t { plain, fp8, fp8_packed_scales };

  static ExpertGroupOptions options(int experts, int hidden, int top_k, int tokens) {
    return {.num_experts = experts,
            .hidden = hidden,
            .top_k = top_k,
            .max_tokens = tokens,
            .invariant = true,
            .static_shapes = true};
  }

  PaddedCalls(Rig& its_rig, Tokens& its_tokens, Format its_format, std::int64_t its_room)
      : rig(its_rig),
        tokens(its_tokens),
        format(its_format),
        room(its_room),
        local(rig->shape().local()),
        columns(divide_up(tokens.hidden, kScaledRun) /
                (format == Format::fp8_packed_scales ? 4 : 1)),
        rows(local * room * tokens.hidden * 2),
        outputs(rows.size()),
        scales(local * columns * room),
        counts(local),
        running_counts(local, 100) {}

  Engine::Handle dispatch(Stream stream = {}) {
    DispatchRequest request = tokens.request(rig);
    request.weights = {};
    request.fp8 = format != Format::plain;
    request.power_of_two = format == Format::fp8_packed_scales;
    request.padded = {
        view(rows, request.fp8 ? kFloat8E4M3 : kBFloat16, local * room, tokens.hidden),
        {},
        view(counts, kInt32, 1, local),
        view(running_counts, kInt64, 1, local)};
    if (request.fp8) {
      request.padded->scales =
          view(scales, request.power_of_two ? kInt32 : kFloat32, local * columns, room);
    }
    return rig->dispatch(request, {stream, true});
  }

  Engine::Handle combine(const Outcome& batch, Stream stream = {}) {
    Followup request{batch.routing, {view(outputs, kBFloat16, local * room, tokens.hidden)}, true};
    request.late_weights = {tokens.request(rig).ids, tokens.request(rig).weights};
    return rig->combine(request, {stream, true});
  }

  TensorView view(auto& values, DType dtype, std::int64_t height, std::int64_t width) {
    return TensorView::contiguous(values.data(), dtype, {height, width}, rig.device());
  }

  Rig& rig;
  Tokens& tokens;
  Format format;
  std::int64_t room;
  std::int64_t local;
  std::int64_t columns;
  stand_in::Vector<std::byte> rows;
  stand_in::Vector<std::byte> outputs;  ///< Of the experts.
  stand_in::Vector<std::uint32_t> scales;
  stand_in::Vector<std::int32_t> counts;
  stand_in::Vector<std::int64_t> running_counts;
};

}  // namespace tokenferry::ep

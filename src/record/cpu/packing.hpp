#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "record/codec.hpp"

// The codec on the CPU, a segment at a time. The number of values is a multiple of 128.
namespace tokenferry::record {

Form measure(std::span<const std::uint16_t> values);
void pack(std::span<const std::uint16_t> values, Form form, std::uint8_t* body);
/// Meanwhile it fetches the memory at `next` into the cache.
void unpack(const std::uint8_t* body, Form form, std::span<std::uint16_t> values,
            const std::byte* next);

}  // namespace tokenferry::record

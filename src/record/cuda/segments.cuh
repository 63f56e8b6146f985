#pragma once

#include "record/cuda/block_aead.cuh"
#include "record/cuda/block_codec.cuh"
#include "record/cuda/raw_access.cuh"

// What a block does with a segment. Each class is its shared memory, where the segment is packed
// and sealed, or opened and unpacked. So each byte crosses device memory once in each form.
namespace tokenferry::record {

struct SegmentAddress {
  std::byte* record;
  std::uint32_t number;  ///< In the record.
  std::uint32_t raw_bytes;

  __device__ __forceinline__ Entry& entry() const {
    return *reinterpret_cast<Entry*>(record + entry_at(number));
  }
};

/// Measuring is a kernel of its own, because a segment's tag covers the size of its whole record.
class SegmentMeasurer {
 public:
  /// The segment's form, all but its offset. `packed` says whether to try the codec.
  template <class Map>
  __device__ __forceinline__ Form measure(const Map& map, std::uint32_t raw_bytes, bool packed) {
    if (!packed || !packable(raw_bytes)) return raw_form(raw_bytes);
    lines_.fill(map);
    __syncthreads();
    lines_.gather(map, raw_bytes, raw_);
    return measuring_.choose(raw_, raw_bytes);
  }

 private:
  uint4 raw_[kSegmentGroups];
  LineTable lines_;
  Measuring measuring_;
};

class SegmentCoder {
 protected:
  /// By a whole warp.
  __device__ __forceinline__ void read_context(const SealContext& context, SegmentAddress segment) {
    constexpr int kIdentityUnits = sizeof(Identity) / kUnit;
    const int unit = device::lane();
    if (unit < sizeof(SealContext) / kUnit) {
      uint4* to = unit < kIdentityUnits ? reinterpret_cast<uint4*>(&aead_.binding) + unit
                                        : aead_.key + (unit - kIdentityUnits);
      *to = reinterpret_cast<const uint4*>(&context)[unit];
    }
    __syncwarp();
    if (unit != 0) return;
    aead_.binding.identity.segment = segment.number;
    segment_ = segment;
  }

  __device__ __forceinline__ Header& header() { return aead_.binding.identity.header; }
  __device__ __forceinline__ Form& form() { return aead_.binding.form; }
  __device__ __forceinline__ bool sealed() { return header().cipher != Cipher::none; }
  __device__ __forceinline__ Packed packed() { return {segment_.raw_bytes / 2, form()}; }
  __device__ __forceinline__ uint4* stored() {
    return reinterpret_cast<uint4*>(segment_.record + form().offset);
  }

  BlockAead<kWorkingBodyBytes> aead_;
  LineTable lines_;
  SegmentAddress segment_;
};

class SegmentSealer : SegmentCoder {
 public:
  /// By a whole warp, before a barrier. `form` has its offset.
  __device__ __forceinline__ void prepare(const SealContext& context, SegmentAddress segment,
                                          const Form& form, std::uint32_t record_bytes) {
    read_context(context, segment);
    if (device::lane() != 0) return;
    header().record_bytes = record_bytes;
    this->form() = form;
  }

  /// For the caller to store, once for each record.
  using SegmentCoder::header;

  /// Writes the segment's body and its entry.
  template <class Map>
  __device__ __forceinline__ void seal(const Map& map) {
    lines_.fill(map);
    __syncthreads();
    lines_.gather(map, segment_.raw_bytes, aead_.text);
    if (sealed()) aead_.derive_mac_key();
    if (form().mode == Mode::raw) {
      __syncthreads();
    } else {
      pack(aead_.text, packed(), escapes_);
    }
    if (sealed()) aead_.encrypt();

    uint4* body = stored();
    const std::uint32_t units = aead_.text_units();
#pragma unroll
    for (int turn = 0; turn < kThreadGroups; ++turn) {
      if (own_group(turn) < units) __stwb(body + own_group(turn), aead_.text[own_group(turn)]);
    }
    if (!aead_.is_tag_warp()) return;
    const uint4 tag = sealed() ? aead_.tag() : uint4{};
    if (device::lane() != 0) return;
    copy_unit(segment_.entry().form, form());
    copy_unit(segment_.entry().tag, tag);
  }

 private:
  EscapeIndex escapes_;
};

class SegmentOpener : SegmentCoder {
 public:
  /// Once for a block, before a barrier.
  __device__ __forceinline__ void initialize() { unpacker_.initialize(); }

  /// By a whole warp, between barriers.
  __device__ __forceinline__ void prepare(const SealContext& context, SegmentAddress segment) {
    read_context(context, segment);
    if (device::lane() != 0) return;
    const std::uint32_t record_bytes = header().record_bytes;
    sound_ = entry_at(segment.number + 1) <= record_bytes;
    if (!sound_) return;
    copy_unit(form(), segment.entry().form);
    copy_unit(expected_tag_, segment.entry().tag);
    sound_ = sound(form(), segment.raw_bytes, record_bytes);
  }

  __device__ __forceinline__ std::uint32_t raw_bytes() const { return segment_.raw_bytes; }

  /// Writes the raw bytes, unless the segment fails its check: then it writes none, and is false.
  template <class Map>
  __device__ __forceinline__ bool open(const Map& map) {
    if (!sound_) return false;
    fetch(map);
    bool forged = false;
    if (sealed()) {
      aead_.decrypt();
      if (aead_.is_tag_warp()) forged = differ(aead_.tag(), expected_tag_);
    }
    if (form().mode == Mode::raw) {
      if (__syncthreads_or(forged) != 0) return false;
      lines_.scatter(map, raw_bytes(), [&](std::uint32_t group) { return aead_.text[group]; });
      return true;
    }
    auto* body = reinterpret_cast<std::uint8_t*>(aead_.text);
    const Packed parts = packed();
    unpacker_.prepare(body, parts);  // It stays in bounds whatever the text is.
    if (__syncthreads_or(forged) != 0) return false;
    lines_.scatter(map, raw_bytes(),
                   [&](std::uint32_t group) { return unpacker_.unpack(body, parts, group); });
    return true;
  }

 private:
  __device__ __forceinline__ static bool differ(uint4 a, uint4 b) {
    return ((a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w)) != 0;
  }

  /// The body is read once, so that it cannot change between its check and its use. The addresses
  /// and the MAC's key are worked out while it is on its way.
  template <class Map>
  __device__ __forceinline__ void fetch(const Map& map) {
    const uint4* from = stored() + threadIdx.x;
    const uint4* end = aead_.text + aead_.text_units();
#pragma unroll 1
    for (uint4* to = aead_.text + threadIdx.x; to < end; to += kBlockThreads) {
      start_copy(to, from);
      from += kBlockThreads;
    }
    lines_.fill(map);
    if (sealed()) aead_.derive_mac_key();
    finish_copies();
    __syncthreads();
  }

  Unpacker unpacker_;
  uint4 expected_tag_;
  bool sound_;
};

}  // namespace tokenferry::record

#include "kv/client/cuda/kernels.hpp"

#include "record/cuda/segments.cuh"

namespace tokenferry::kv {
namespace {

using device::kAllLanes;
using record::kBlockThreads;

/// As many as the shared memory of an H100's SM holds.
constexpr int kBlocksPerSm = 4;

/// Where one segment of one record lies in the pages.
struct SegmentPages {
  const PageView* tensor;
  const std::int32_t* page_ids;  // The record's.
  std::uint32_t first_byte;      // In the chunk's pages of that tensor.
  std::uint32_t raw_bytes;
  std::uint32_t step;

  __device__ __forceinline__ static SegmentPages of(const StagedPiece& piece, std::uint32_t record,
                                                    std::uint32_t number) {
    const PageView* tensor = piece.tensors;
#pragma unroll 1
    while (number - tensor->first_segment >= tensor->segments()) ++tensor;
    const std::uint32_t own = number - tensor->first_segment;
    return {tensor, piece.page_ids + (record * piece.chunk_pages), own * record::kSegmentBytes,
            tensor->segment_bytes(own),
            record::access_step(tensor->address_bits, tensor->run_bytes)};
  }

  __device__ __forceinline__ std::byte* address(std::uint32_t at) const {
    if (at >= raw_bytes) return nullptr;
    const auto page_bytes = static_cast<std::uint32_t>(tensor->page_bytes);
    const auto run_bytes = static_cast<std::uint32_t>(tensor->run_bytes);
    at += first_byte;
    const std::int32_t id = page_ids[at / page_bytes];
    if (id < 0) return nullptr;
    at %= page_bytes;
    if (run_bytes == page_bytes) return tensor->page(id) + at;
    return tensor->page(id) + tensor->run_offset(at / run_bytes) + (at % run_bytes);
  }

  __device__ __forceinline__ void zero() const {
    record::scatter_by_steps(*this, raw_bytes, [](std::uint32_t) { return uint4{}; });
  }
};

/// Reads a word that a stream may be writing. What the stream copied before is then visible.
__device__ __forceinline__ std::uint32_t read_flag(const std::uint32_t& flag) {
  std::uint32_t value = 0;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(&flag) : "memory");
  return value;
}

/// The pieces that a launch opens, in each block's shared memory. Blocks claim their segments one
/// by one, so those that get an SM first do the most.
class ArrivedPieces {
 public:
  /// By a whole warp. The first block to see any piece decides for all, and none waits.
  __device__ __forceinline__ void find(const OpenArguments& arguments) {
    RingState& ring = *arguments.ring;
    const std::uint32_t first = ring.opened;
    const auto* piece = reinterpret_cast<const StagedPiece*>(
        arguments.tables +
        ((first + device::lane()) % RingState::kMostPieces * arguments.table_bytes));
    std::uint32_t count = 0;
    if (device::lane() == 0) {
      count = read_flag(ring.arrived) - first;
      if (count > 0 && piece->transfer != read_flag(ring.ready)) count = 0;
      __threadfence();
      if (const std::uint32_t decided = atomicCAS(&ring.taken, 0, count)) count = decided;
      __threadfence();
    }
    __syncwarp();
    count = __shfl_sync(kAllLanes, count, 0);
    const std::uint32_t own = device::lane() < count ? piece->record_count * piece->segments : 0;
    pieces_[device::lane()] = piece;
    ends_[device::lane()] = device::inclusive_sum(own);
    __syncwarp();
  }

  struct Claim {
    const StagedPiece* piece;  // Null once all are claimed.
    std::uint32_t segment;     // Among those of all its records.
  };

  /// By a whole warp.
  __device__ __forceinline__ Claim claim(RingState& ring) const {
    std::uint32_t next = 0;
    // A block that saw no piece must not use up the segments that a later one finds.
    if (device::lane() == 0 && ends_[0] > 0) next = atomicAdd(&ring.next_segment, 1);
    next = __shfl_sync(kAllLanes, next, 0);
    const int before = __popc(__ballot_sync(kAllLanes, ends_[device::lane()] <= next));
    if (before == RingState::kMostPieces) return {};
    return {pieces_[before], before == 0 ? next : next - ends_[before - 1]};
  }

  __device__ __forceinline__ const StagedPiece& operator[](int index) const {
    return *pieces_[index];
  }

 private:
  static_assert(RingState::kMostPieces == device::kWarp);

  const StagedPiece* pieces_[RingState::kMostPieces];
  std::uint32_t ends_[RingState::kMostPieces];  // Of their segments.
};

/// Tells the host of each record with a segment that failed, and zeroes its other segments.
__device__ __forceinline__ void zero_failed_records(const StagedPiece& piece) {
#pragma unroll 1
  for (std::uint32_t record = 0; record < piece.record_count; ++record) {
    const std::uint32_t failed = __ldcg(&piece.records[record].failed_segments);
    if (failed > 0 && threadIdx.x == 0) piece.results[record] = 1;
    if (failed == 0 || failed == piece.segments) continue;
#pragma unroll 1
    for (std::uint32_t number = 0; number < piece.segments; ++number)
      SegmentPages::of(piece, record, number).zero();
  }
}

/// The block that ends last zeroes what failed, and then lets the waiting streams go on.
__device__ __forceinline__ void end_launch(RingState& ring, const ArrivedPieces& pieces) {
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(&ring.ended_blocks, 1) == gridDim.x - 1;
    __threadfence();
  }
  if (__syncthreads_or(last) == 0) return;
  const std::uint32_t taken = __ldcg(&ring.taken);
  if (__ldcg(&ring.any_failed) != 0) {
#pragma unroll 1
    for (int piece = 0; piece < taken; ++piece) zero_failed_records(pieces[piece]);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  ring.taken = ring.next_segment = ring.ended_blocks = ring.any_failed = 0;
  __threadfence_system();
  atomicAdd(&ring.opened, taken);
}

}  // namespace

__global__ void __launch_bounds__(kBlockThreads, kBlocksPerSm)
    open_records(const __grid_constant__ OpenArguments arguments) {
  __shared__ record::SegmentOpener opener;
  __shared__ ArrivedPieces pieces;
  __shared__ SegmentPages pages;
  __shared__ StagedRecord* staged;  // The segment's record; null once there is none left.
  RingState& ring = *arguments.ring;
  opener.initialize();
  if (device::warp() == 0) pieces.find(arguments);
  while (true) {
    if (device::warp() == 0) {
      const auto [piece, segment] = pieces.claim(ring);
      if (piece == nullptr) {
        if (device::lane() == 0) staged = nullptr;
      } else {
        const std::uint32_t record = segment / piece->segments;
        const std::uint32_t number = segment % piece->segments;
        StagedRecord* own = piece->records + record;
        const SegmentPages found = SegmentPages::of(*piece, record, number);
        opener.prepare(own->context, {piece->buffer + own->offset, number, found.raw_bytes});
        if (device::lane() == 0) {
          pages = found;
          staged = own;
        }
      }
    }
    __syncthreads();
    if (staged == nullptr) break;
    if (!opener.open(pages)) {
      pages.zero();
      if (threadIdx.x == 0) {
        atomicAdd(&staged->failed_segments, 1);
        atomicOr(&ring.any_failed, 1);
      }
    }
    __syncthreads();
  }
  end_launch(ring, pieces);
}

/// A block for each segment.
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerSm)
    measure_records(const __grid_constant__ SealArguments arguments) {
  __shared__ record::SegmentMeasurer measurer;
  const StagedPiece& piece = arguments.piece;
  const auto pages =
      SegmentPages::of(piece, blockIdx.x / piece.segments, blockIdx.x % piece.segments);
  const record::Form form = measurer.measure(pages, pages.raw_bytes, pages.tensor->packed);
  if (threadIdx.x == 0) arguments.forms[blockIdx.x] = form;
}

/// A block for each segment. Each adds up the measured sizes to find its place in the buffer.
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerSm)
    seal_records(const __grid_constant__ SealArguments arguments) {
  __shared__ record::SegmentSealer sealer;
  __shared__ record::BlockReduction sums[3];
  const StagedPiece& piece = arguments.piece;
  const std::uint32_t record = blockIdx.x / piece.segments;
  const std::uint32_t number = blockIdx.x % piece.segments;
  const std::uint32_t first = blockIdx.x - number;
  std::uint32_t before_record = 0;
  std::uint32_t before_segment = 0;
  std::uint32_t through_record = 0;
#pragma unroll 1
  for (std::uint32_t other = threadIdx.x; other < first + piece.segments; other += kBlockThreads) {
    const std::uint32_t bytes = arguments.forms[other].bytes;
    before_record += other < first ? bytes : 0;
    before_segment += other < blockIdx.x ? bytes : 0;
    through_record += bytes;
  }
  before_record = sums[0].sum(before_record);
  const std::uint32_t head = record::entry_at(piece.segments);
  const std::uint32_t offset = head + sums[1].sum(before_segment) - before_record;
  const std::uint32_t record_bytes = head + sums[2].sum(through_record) - before_record;
  std::byte* start = piece.buffer + (record * head) + before_record;

  const auto pages = SegmentPages::of(piece, record, number);
  if (device::warp() == 0) {
    record::Form form = arguments.forms[blockIdx.x];
    form.offset = offset;
    sealer.prepare(piece.records[record].context, {start, number, pages.raw_bytes}, form,
                   record_bytes);
  }
  sealer.seal(pages);
  if (number != 0 || threadIdx.x >= sizeof(record::Header) / record::kUnit) return;
  reinterpret_cast<uint4*>(start)[threadIdx.x] =
      reinterpret_cast<const uint4*>(&sealer.header())[threadIdx.x];
  if (threadIdx.x == 0) piece.results[record] = record_bytes;
}

RecordKernels::RecordKernels(int device_index) : launcher_(device_index) {
  launcher_.load(open_records, measure_records, seal_records);
}

void RecordKernels::open(const OpenArguments& arguments, Stream stream) const {
  // Only the kernel knows how much has arrived, so every launch can fill the GPU.
  launcher_.launch(open_records, {launcher_.multiprocessors() * kBlocksPerSm, kBlockThreads},
                   stream, arguments);
}

void RecordKernels::seal(const SealArguments& arguments, Stream stream) const {
  const device::Grid grid{arguments.piece.record_count * arguments.piece.segments, kBlockThreads};
  launcher_.launch(measure_records, grid, stream, arguments);
  launcher_.launch(seal_records, grid, stream, arguments);
}

}  // namespace tokenferry::kv

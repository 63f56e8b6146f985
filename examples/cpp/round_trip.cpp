// Sends two tokens through four experts, and a KV cache through host memory.
#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <iostream>
#include <numeric>
#include <vector>

#include <tokenferry/expert_group.hpp>
#include <tokenferry/kv_store.hpp>

namespace {

namespace tf = tokenferry;

void run_experts() {
  // For several ranks, also pass a tf::Collective: MPI_Allgather is enough to make one.
  tf::ExpertGroup group(
      {.num_experts = 4, .hidden = 1, .top_k = 2, .max_tokens = 2, .dtype = tf::kFloat32});
  std::array x{1.0F, 10.0F};
  std::array<std::int32_t, 4> ids{1, 3, 2, -1};
  std::array weights{0.5F, 0.5F, 1.0F, 0.0F};
  const tf::Batch batch =
      group.dispatch(tf::TensorView::contiguous(x.data(), tf::kFloat32, {2, 1}),
                     tf::TensorView::contiguous(ids.data(), tf::kInt32, {2, 2}),
                     tf::TensorView::contiguous(weights.data(), tf::kFloat32, {2, 2}));

  // Expert e multiplies its rows by e + 1.
  auto* rows = static_cast<float*>(batch.x.data);
  const auto* offsets = static_cast<const std::int32_t*>(batch.offsets.data);
  for (int expert = 0; expert < 4; ++expert) {
    for (int row = offsets[expert]; row < offsets[expert + 1]; ++row)
      rows[row] *= static_cast<float>(expert + 1);
  }

  const tf::Tensor y = group.combine(batch.x, batch);
  const auto* sums = static_cast<const float*>(y.data);
  std::cout << "combined: " << sums[0] << ' ' << sums[1] << '\n';
}

void restore_kv() {
  std::vector<float> layer(64);  // Four pages of 16 tokens, a value a token.
  std::iota(layer.begin(), layer.end(), 0.0F);
  tf::KVStore store({{tf::TensorView::contiguous(layer.data(), tf::kFloat32, {4, 16})}},
                    {.model = "example", .chunk_tokens = 32, .capacity = 1 << 20});

  const std::vector<std::int32_t> tokens(32, 7);
  store.save(tokens, std::array{2, 3}).wait();
  std::ranges::fill(layer, 0.0F);

  const tf::Hit hit = store.lookup(tokens);
  store.load(hit, std::array{0, 1}).wait();
  std::cout << "restored " << hit.tokens() << " tokens: " << layer[0] << " to " << layer[31]
            << '\n';
}

}  // namespace

int main() {
  try {
    run_experts();
    restore_kv();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

import torch, tokenferry

ep = tokenferry.ExpertGroup(num_experts=64, hidden=2048, top_k=8, device="cpu")
x = torch.randn(128, 2048, dtype=torch.bfloat16)
scores, ids = torch.rand(128, 64).topk(8)

def experts(batch):    # local expert i has the rows batch.offsets[i]:batch.offsets[i + 1]
    return 2 * batch.x

y = ep.apply(x, ids, scores.softmax(1), experts)    # pipelined, and differentiable
assert torch.allclose(y, 2 * x, rtol=0.01)

import torch, tokenferry

pages = [torch.randn(64, 16, 8, 128, dtype=torch.bfloat16) for layer in range(4)]    # 16 tokens each
store = tokenferry.KVStore(pages, model="name@revision", capacity="256MiB")
tokens = list(range(512))

store.save(tokens, page_ids=range(32)).wait()
with store.lookup(tokens) as hit:
    transfer = store.load(hit, page_ids=range(32, 64))
transfer.wait_layer(0)    # layer 0 can run while the rest arrives
transfer.wait()
assert torch.equal(pages[3][32:], pages[3][:32])

"""`tokenferry bench` and its commands."""

import typer

from tokenferry.cli import (
    bench_cache,
    bench_ep,
    bench_kv,
    bench_model,
    bench_observe,
    bench_overlap,
    bench_serve,
    bench_tiers,
    bench_ttft,
)

app = typer.Typer(help="Measure tokenferry, its baselines and the physical floor in one run.")
app.command()(bench_ep.ep)
app.command()(bench_kv.kv)
app.command()(bench_ttft.ttft)
app.command()(bench_tiers.tiers)
app.command()(bench_cache.cache)
app.command()(bench_serve.serve)
app.command()(bench_overlap.overlap)
app.command()(bench_model.model)
app.command()(bench_observe.observe)
app.command()(bench_kv.sample)

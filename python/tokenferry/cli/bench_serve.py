"""`tokenferry bench serve`: its options and its table."""

from dataclasses import asdict

from tokenferry.bench import serve as serve_bench
from tokenferry.cli import bench_shared as shared
from tokenferry.cli import launch, output


def serve(
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    seconds: shared.SecondsOption = 3,
    json: output.JsonFlag = False,
    plot: shared.PlotOption = None,
) -> None:
    """What saves cost a replay of vLLM's step loop. A CPU runs a smaller model."""
    chosen = launch.pick_device(device)
    scaled_down = chosen.type != "cuda"
    work = serve_bench.SMALL if scaled_down else serve_bench.FULL
    with output.progress() as step:
        step("Serving prompts that never repeat")
        result = serve_bench.measure(work, chosen, seconds)

    hardware = shared.describe_hardware(chosen, 1)
    baseline = result.timings[serve_bench.BASELINE].median
    slowdown = {name: result.timings[name].median / baseline - 1 for name in result.saved}
    title = f"Prompts that never repeat{', scaled down' * scaled_down}; {hardware}"
    if json:
        facts = {"hardware": hardware, "scaled_down": scaled_down, "workload": asdict(work)}
        output.print_json(facts | asdict(result) | {"slowdown": slowdown})
    else:
        print(
            f"{work.requests} prompts of {work.prompt_tokens} tokens and {work.new_tokens} new"
            f" tokens each, {work.step_tokens} a step. The matrix products of {work.layers} layers,"
            f" hidden {work.hidden}, MLP {work.mlp}; {output.amount(work.token_bytes)} of BF16 KV a"
            " token; no attention.\n"
        )
        cells = {name: (f"{slowdown[name]:+.1%}", f"{s:.0%}") for name, s in result.saved.items()}
        rows = [
            (*shared.time_cells(n, t), *cells.get(n, ("", ""))) for n, t in result.timings.items()
        ]
        output.print_table(title, (*shared.TIME_HEADER, "Slower by", "Chunks saved"), rows)
    shared.draw(plot, title, {"Time to serve the prompts": result.timings})

"""What a platform cannot run, and how far the cost model can be trusted on it."""

from tokenferry.errors import InvalidArgument
from tokenferry.planning.topology import Description


def check_request(description: Description, hosts: list[int], fp8: bool, shipped: bool) -> None:
    """A `shipped` platform is a real machine, so its hosts cannot be given more ranks."""
    name, ranks = description["name"], sum(hosts)
    if fp8 and not description.get("fp8", True):
        raise InvalidArgument(f"plan: {name} has no FP8, so --wire-dtype must be int8, got fp8")
    if ranks > (most := description.get("max_ranks", ranks)):
        raise InvalidArgument(
            f"plan: one pod of {name} has at most {most:,} ranks, got {ranks:,}; links between pods"
            " are not modelled"
        )
    if shipped and max(hosts) > (most := description["ranks_per_host"]):
        raise InvalidArgument(
            f"plan: a host of {name} has at most {most} ranks, got {max(hosts):,}; describe a"
            f' larger one in a file, with base = "{name}" and ranks_per_host'
        )


def origin(description: Description) -> str | None:
    """Where the fitted constants come from. None for a topology that has none."""
    if kernels := description.get("fitted", {}).get("kernels"):
        return (
            f"The constants were fitted to other libraries' kernels: {kernels}."
            " To measure tokenferry's, run tokenferry bench ep."
        )
    return None


def extrapolations(
    description: Description, ranks: int, tokens: int, row_bytes: list[int]
) -> list[str]:
    """Each way in which a request lies outside the figures that the constants were fitted to."""
    notes = []
    for key, unit, values in (
        ("ranks", "ranks", [ranks]),
        ("tokens", "tokens a rank", [tokens]),
        ("row_bytes", "bytes a row", row_bytes),
    ):
        if key in description.get("fitted", {}):
            low, high = description["fitted"][key]
            if outside := sorted({value for value in values if not low <= value <= high}):
                asked = " and ".join(f"{value:,}" for value in outside)
                span = f"{low:,} to {high:,}" if low < high else f"only {low:,}"
                notes.append(f"{asked} {unit}, where the fit had {span}")
    return notes

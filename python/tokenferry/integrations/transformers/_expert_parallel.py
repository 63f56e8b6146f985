"""`ep_implementation="tokenferry"` for transformers' own expert parallelism.

transformers shards, loads and saves the weights. This file only takes tokens to them and back.
"""

from functools import partial
from importlib.util import find_spec
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.integrations import moe

from tokenferry._arguments import typed
from tokenferry.credentials import Credentials
from tokenferry.errors import Error
from tokenferry.experts import ExpertGroup
from tokenferry.experts._batch import Batch
from tokenferry.experts._choices import check_algorithm
from tokenferry.experts._operators import eagerly

# The oldest releases that we support have no registry.
_HAS_REGISTRY = find_spec("transformers.distributed.expert_parallel") is not None


def register_ep_implementation(
    name: str,
    *,
    timeout: float | None = None,
    invariant: bool = False,
    algorithm: str = "auto",
    credentials: Credentials | None = None,
) -> None:
    """Makes `DistributedConfig(ep_implementation=name)` exchange tokens through tokenferry.

    Importing this package registers "tokenferry" with the default options, which are those of
    `ExpertGroup`. A call affects the models that are loaded after it.
    """
    operation = "register_ep_implementation"
    if not _HAS_REGISTRY:
        raise Error(f"{operation}: this transformers has no ep_implementation; upgrade it")
    from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface

    check_algorithm(algorithm)
    options = {
        "timeout": timeout,
        "invariant": typed(operation, "invariant", invariant, bool),
        "algorithm": algorithm,
        "credentials": credentials and typed(operation, "credentials", credentials, Credentials),
    }
    kind = type("TokenferryEP", (ExpertParallel, EPImplementation), {"options": options})
    EPImplementationInterface.register(typed(operation, "name", name, str), kind)


class Groups:
    """A model's groups. Layers of one shape share a group, and so its buffers."""

    # transformers gives all layers of a model one mesh object. Equal meshes of two models must not
    # share: ranks free a model at different times, and would disagree on whether a group exists.
    _by_mesh: ClassVar["WeakValueDictionary[int, Groups]"] = WeakValueDictionary()

    def __init__(self, mesh: DeviceMesh, options: dict[str, Any]) -> None:
        self._mesh = mesh
        self._options = options
        self.made: dict[tuple[object, ...], ExpertGroup] = {}

    @classmethod
    def of(cls, mesh: DeviceMesh, options: dict[str, Any]) -> "Groups":
        return cls._by_mesh.setdefault(id(mesh), cls(mesh, options))

    def get(self, experts: int, x: torch.Tensor, top_k: int) -> ExpertGroup:
        """Collective when the shape is new."""
        key = (experts, x.shape[1], top_k, x.dtype, x.device)
        if key not in self.made:
            self.made[key] = ExpertGroup(
                self._mesh.get_group(),
                num_experts=experts,
                hidden=x.shape[1],
                top_k=top_k,
                max_tokens=(2**31 - 1) // top_k,
                dtype=x.dtype,
                device=x.device,
                **self._options,
            )
        return self.made[key]


class ExpertParallel:
    """One MoE layer's exchange. `register_ep_implementation` adds transformers' base class."""

    options: ClassVar[dict[str, Any]]
    experts_forward: Any
    num_local_experts: int

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)  # type: ignore[call-arg]
        self._module = experts
        self._count = self.num_local_experts * ep_mesh.size()
        self._tp_mesh = tp_mesh
        self._groups = Groups.of(ep_mesh, self.options)

    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return eagerly(self._run)(hidden_states, top_k_index, top_k_weights)

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        experts = partial(self._experts, x.dtype)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        group = self._groups.get(self._count, x, ids.shape[1])
        # Each further part would make another gradient of all the experts' weights, and add it.
        apply = partial(group.apply, experts=experts, parts=1 if torch.is_grad_enabled() else None)
        if self._tp_mesh.size() == 1:
            return apply(x, ids, weights)
        # Tensor-parallel ranks hold the same tokens, so each sends only its slice of them.
        y = apply(self._slice(x), self._slice(ids), self._slice(weights))
        slices = DTensor.from_local(
            y, self._tp_mesh, [Shard(0)], shape=x.shape, stride=(x.shape[1], 1)
        )
        return slices.full_tensor()

    def _slice(self, whole: torch.Tensor) -> torch.Tensor:
        same = DTensor.from_local(whole, self._tp_mesh, [Replicate()])
        return same.redistribute(placements=[Shard(0)]).to_local()

    def _experts(self, dtype: torch.dtype, batch: Batch) -> torch.Tensor:
        """`dtype` is that of the layer's input, before any cast for the exchange."""
        if len(batch.x) == 0 and not torch.is_grad_enabled():
            return batch.x
        if len(batch.x) == 0:
            # FSDP reduces the experts' gradients among ranks, so a rank without rows needs some.
            row = batch.x.sum(dim=0, keepdim=True).to(dtype)
            out = self._as_top_1(row, batch.counts.new_zeros(1, dtype=torch.int64))[:0]
        elif self._runs_grouped_products():
            out = self._grouped(batch)
        else:
            out = self._as_top_1(batch.x.to(dtype), _expert_of_rows(batch))
        return out.to(batch.x.dtype)

    def _runs_grouped_products(self) -> bool:
        """Whether the module's forward is transformers' sort around two plain grouped products."""
        module = self._module
        return (
            hasattr(module, "is_transposed")
            and hasattr(self.experts_forward, "__wrapped__")  # By `use_experts_implementation`.
            and module.config._experts_implementation in ("auto", "grouped_mm")
            and hasattr(module, "down_proj")
            and module.down_proj.element_size() > 1  # Quantised experts have their own products.
        )

    def _grouped(self, batch: Batch) -> torch.Tensor:
        module = self._module
        ids = _expert_of_rows(batch) if module.has_bias or module.has_post_expert_norm else None

        def project(rows: torch.Tensor, name: str) -> torch.Tensor:
            bias = getattr(module, f"{name}_bias")[ids] if module.has_bias else None
            weight = getattr(module, name)
            return moe._grouped_linear(rows, weight, batch.offsets[1:], bias, module.is_transposed)

        if module.has_gate:
            inner = module._apply_gate(project(batch.x, "gate_up_proj"))
        else:
            inner = module.act_fn(project(batch.x, "up_proj"))
        out = project(inner, "down_proj")
        return module._apply_post_expert_norm(out, ids) if module.has_post_expert_norm else out

    def _as_top_1(self, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """The module's own forward, with each row as a token that chose one expert."""
        out: torch.Tensor = self.experts_forward(rows, ids[:, None], rows.new_ones(len(rows), 1))
        return out


def _expert_of_rows(batch: Batch) -> torch.Tensor:
    return torch.repeat_interleave(batch.counts.long(), output_size=len(batch.x))


if _HAS_REGISTRY:
    register_ep_implementation("tokenferry")

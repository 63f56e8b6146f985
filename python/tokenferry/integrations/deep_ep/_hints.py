"""DeepEP's tuning. Callers build it and pass it on, and none of it has an effect."""

from dataclasses import dataclass


@dataclass
class Config:
    """How DeepEP's kernels divide their work. The engine sizes its own buffers, so hints are 0."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


class Hints:
    """The part of `Buffer` that only tunes or tidies DeepEP's own kernels."""

    num_sms = 20

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Hints.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Hints.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Hints.num_sms)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return 0

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 works, which it does on every device."""
        return True

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The two modes share no memory, so neither leaves anything for the other to clean."""


class ElasticHints:
    """The same for `ElasticBuffer`."""

    _NUM_SMS = 20

    @staticmethod
    def get_buffer_size_hint(
        group: object,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """What a rank sends in one call. Callers compare it, to learn when they need more room."""
        return 2 * num_max_tokens_per_rank * hidden

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *rates: float, **named_rates: float
    ) -> int:
        return self._NUM_SMS

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return 1

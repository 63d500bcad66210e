"""The tables that say which library serves a call. Each names the arguments as its ops do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from jitops.families.attention import modules
from jitops.loader.table import Dtype, Given, Size, Table


def _paged(k: str, v: str, soft_cap: str) -> Table:
    return Table(
        {
            "DTYPE": Dtype("out"),
            "CACHE": Dtype(k),
            "HEAD_QK": Size(k, -1, round_up=True),
            "HEAD_V": Size(v, -1, round_up=True),
            "EXTRAS": Given(tensors=["alibi_slopes"], numbers=[soft_cap]),
        },
        [modules.hopper_paged, modules.portable_paged],
        device="q",
    )


PAGED = _paged("k", "v", "softcap")
VARLEN = _paged("k", "v", "logits_soft_cap")
KVCACHE = _paged("k_cache", "v_cache", "softcap")
LATENT = Table(
    {"DTYPE": Dtype("o"), "CACHE": Dtype("kv_buffer")},
    [modules.hopper_latent, modules.portable_latent],
    device="q",
)


@contextmanager
def watching(force: str | None = None) -> Iterator[list[str]]:
    """As Table.watching, for all of them."""
    taken: list[str] = []
    with ExitStack() as stack:
        for table in (PAGED, VARLEN, KVCACHE, LATENT):
            stack.enter_context(table.watching(force, taken))
        yield taken

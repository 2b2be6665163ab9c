"""How GGUF files hold a Mamba2 layer, in any architecture."""

from dataclasses import dataclass
from typing import NamedTuple

from ...formats import Stored
from ..config import Config
from .architecture import Rule, Table
from .keys import Keys
from .transforms import NegatedExp, Transform, as_floats


@dataclass(frozen=True)
class _Grouped(Transform):
    """A vector is stored as a matrix, with a row for each of its `groups`."""

    groups: int

    def apply(self, tensor: Stored, config: Config) -> Stored:
        return as_floats(tensor).view(self.groups, -1)

    def undo(self, tensor: Stored, config: Config) -> Stored:
        return as_floats(tensor).flatten()

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.groups, shape[0] // self.groups


def mamba2_tensors(owner: str, num_groups: int) -> Table:
    """Returns the table of the layer that transformers calls `owner`."""
    return {
        "ssm_in": f"{owner}.in_proj",
        "ssm_conv1d": f"{owner}.conv1d",
        "ssm_dt.bias": f"{owner}.dt_bias",
        "ssm_a": Rule(f"{owner}.A_log", NegatedExp()),
        "ssm_d": f"{owner}.D",
        "ssm_norm": Rule(f"{owner}.norm", _Grouped(num_groups)),
        "ssm_out": f"{owner}.out_proj",
    }


class Mamba2Settings(NamedTuple):
    num_heads: int
    head_dim: int
    num_groups: int
    state_size: int
    conv_kernel_size: int
    conv_bias: bool
    bias: bool

    @classmethod
    def of(cls, keys: Keys) -> "Mamba2Settings":
        num_heads = keys.count("ssm.time_step_rank")
        inner_size = keys.count("ssm.inner_size")
        if inner_size % num_heads:
            raise keys.refuse("ssm.inner_size")
        return cls(
            num_heads=num_heads,
            head_dim=inner_size // num_heads,
            num_groups=keys.count("ssm.group_count"),
            state_size=keys.count("ssm.state_size"),
            conv_kernel_size=keys.count("ssm.conv_kernel"),
            conv_bias=any(name.endswith(".ssm_conv1d.bias") for name in keys.entries),
            bias=any(name.endswith(".ssm_in.bias") for name in keys.entries),
        )

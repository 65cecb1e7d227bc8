"""What a parameter is, said once beside it. Weight decay, Muon, sharding and the FLOP count all go by this."""

from enum import Enum
from typing import Any

from flax import nnx


class Role(Enum):
    INPUT = "a matrix of [inputs, outputs], from the residual stream into heads or the MLP"
    OUTPUT = "a matrix of [inputs, outputs], back into the residual stream"
    GATE = "a matrix with one output a head, and so really vectors side by side"
    TABLE = "a row for each token of the vocabulary"
    OTHER = "a bias, a norm's scale, or anything else that is small"

    @property
    def is_matmul(self) -> bool:
        """Whether a layer multiplies each token by it."""
        return self in (Role.INPUT, Role.OUTPUT, Role.GATE)

    @property
    def decays(self) -> bool:
        return self is not Role.OTHER

    @property
    def suits_muon(self) -> bool:
        return self in (Role.INPUT, Role.OUTPUT)


def role_of(parameter: nnx.Variable, stacked: bool) -> Role:
    """Its `role`. Without one, a matrix is an `INPUT` and the rest are `OTHER`. `stacked` ones start with layers."""
    rank = len(parameter.shape) - stacked
    role: Any = parameter.get_metadata().get("role")
    return role or (Role.INPUT if rank == 2 else Role.OTHER)

"""What a forward pass asks of the other ranks."""

from torch import Tensor

from common.models.sharding import WHOLE


class Ranks:
    """This base class is a rank alone. Like kernels, the first three work on the live `rows`, and can be recorded."""

    shard = WHOLE

    def hand_out(self, x: Tensor, rows: Tensor) -> None:
        """Gives every rank the leader's."""

    def add_up(self, x: Tensor, rows: Tensor) -> None:
        """Gives every rank the sum of all."""

    def gather(self, part: Tensor, rows: Tensor, out: Tensor) -> None:
        """Gives the leader all parts side by side, as far as `out` reaches. A rank alone writes to `out` itself."""

    def least(self, values: list[int]) -> list[int]:
        """Of each value, the lowest that any rank has."""
        return values


ALONE = Ranks()

"""What calibration learns about the inputs of a projection."""

import torch

_SAMPLED_ROWS = 128  # of each batch
_LONGEST_ROW = 3.0  # times the median


class InputStatistics:
    """Sums over the rows x that the quantised model gives a projection, and the rows x' that the float model gives."""

    def __init__(self, in_features: int) -> None:
        self.rows = 0
        self.hessian = torch.zeros(in_features, in_features)  # x.T @ x
        self.drift: torch.Tensor | None = None  # x.T @ (x' - x)
        self.absmax = torch.zeros(in_features)
        self.samples: list[torch.Tensor] = []

    def add(self, x: torch.Tensor, original: torch.Tensor | None = None) -> None:
        """Accumulates inputs `x` [tokens, in_features] and, if given, the float model's for the same tokens."""
        if not len(x):
            return
        # A sequence's first token can be a thousand times longer than the rest, and would be all that counts.
        lengths = x.norm(dim=1, keepdim=True)
        if not lengths.isfinite().all():
            raise ValueError("the model gives NaN or infinity on the calibration text")
        shrink = (_LONGEST_ROW * lengths.median() / lengths).nan_to_num(1).clamp(max=1)
        rows = x * shrink
        self.rows += len(x)
        self.hessian.addmm_(rows.T, rows)
        if original is not None:
            self.drift = torch.zeros_like(self.hessian) if self.drift is None else self.drift
            self.drift.addmm_(rows.T, (original - x).mul_(shrink))
        self.absmax = torch.maximum(self.absmax, rows.abs().amax(0))
        self.samples.append(rows[:: -(-len(x) // _SAMPLED_ROWS)].clone())

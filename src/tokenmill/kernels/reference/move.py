"""Moves rows between tensors: gather, scatter, adding into a view, and copying pages of a cache."""

import torch

from .precision import upcast


def _selection(x: torch.Tensor, rows: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    if rows is None:
        return ()
    i, j = (torch.arange(extent, device=x.device) for extent in x.shape[:2])
    return i[:, None, None], j[:, None], rows.to(x.device)[i[:, None] % rows.shape[0], j % rows.shape[1]]


def move_rows(
    source: torch.Tensor,
    source_rows: torch.Tensor | None,
    target_rows: torch.Tensor | None,
    add: bool,
    target: torch.Tensor,
) -> None:
    """Copies or adds rows of `source` to rows of `target`, both [outer, inner, rows, width].

    Indices are [outer, inner, moved], and repeat along the first two dimensions.
    """
    if source.numel() and target.numel():
        moved = source[_selection(source, source_rows)].to(target.device)
        place = _selection(target, target_rows)
        target[place] = (upcast(target[place]) + upcast(moved) if add else moved).to(target.dtype)


def preload(weight: torch.Tensor, size: int) -> None:
    """Does nothing: preloading is a hint, which changes no result."""


def copy_pages(source: torch.Tensor | None, sources: torch.Tensor, targets: torch.Tensor, target: torch.Tensor) -> None:
    """Copies pages into `target`, from `source` or, without one, from `target` itself."""
    target[targets] = (target if source is None else source)[sources]

"""What one step of a model works on."""

from typing import NamedTuple

import torch


class ForwardBatch(NamedTuple):
    """The new tokens of several sequences, packed end to end. All int32. Every layer reads the same plan."""

    tokens: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    slots: torch.Tensor  # [tokens]: page * page size + row, where the token's key and value go
    query_starts: torch.Tensor  # [sequences + 1]
    kv_lengths: torch.Tensor  # [sequences], the new tokens included
    page_table: torch.Tensor  # [sequences, pages]
    output_rows: torch.Tensor  # [outputs]: the tokens whose final hidden states are wanted
    # A mixed-precision cache reads each sequence's last tokens from other pages, and only the rest from those above.
    recent_slots: torch.Tensor  # [tokens]
    recent_lengths: torch.Tensor  # [sequences]
    older_lengths: torch.Tensor  # [sequences]
    recent_table: torch.Tensor  # [sequences, pages]
    state_slots: torch.Tensor  # [sequences]: where recurrent layers keep each one's state
    fresh: torch.Tensor  # [sequences]: 1 if that state starts from zero in this step

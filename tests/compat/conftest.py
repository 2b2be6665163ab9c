import pytest
import torch

from ..tiers import mostly_exhaustive

_DTYPES = mostly_exhaustive([torch.float16, torch.bfloat16, torch.float32], "torch.float16")


@pytest.fixture(params=_DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param

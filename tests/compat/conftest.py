import pytest
import torch

_FURTHER = [pytest.param(dtype, marks=pytest.mark.exhaustive) for dtype in (torch.bfloat16, torch.float32)]


@pytest.fixture(params=[torch.float16, *_FURTHER], ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param

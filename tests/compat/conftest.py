import copy
import functools

import pytest
import torch

import tokenmill.compat.torch_mlu_ops as tmo
from tokenmill.ops._schema import tensors_in

from ..ops.gradients import assert_barred, changed_by, with_history
from ..tiers import mostly_exhaustive

_DTYPES = mostly_exhaustive([torch.float16, torch.bfloat16, torch.float32], "torch.float16")


@pytest.fixture(params=_DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


def _also_under_autograd(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        anchor = torch.ones((), requires_grad=True)
        copied_args, copied_kwargs = with_history(copy.deepcopy([args, kwargs]), anchor)
        result = function(*args, **kwargs)
        tensors = tensors_in([copied_args, *copied_kwargs.values()])
        followed = any(x.requires_grad for x in tensors)
        again, changed = changed_by(lambda: function(*copied_args, **copied_kwargs), tensors)
        if followed:
            assert_barred([*tensors_in(again), *changed], anchor)
        return result

    return call


@pytest.fixture(autouse=True)
def _every_call_under_autograd(monkeypatch):
    """Repeats each call of torch_mlu_ops on copies that require grad. Forward must work, and backward raise."""
    for name in tmo.__all__:
        monkeypatch.setattr(tmo, name, _also_under_autograd(getattr(tmo, name)))

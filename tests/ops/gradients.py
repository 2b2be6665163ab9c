"""Checks that autograd sees what a call reads and writes."""

import dataclasses

import pytest
import torch

from tokenmill import ops

NO_GRADIENT = "which has no gradient"


def _bits(x):
    return x.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def base_of(x):
    return x if x._base is None else x._base


def with_history(argument, anchor):
    """The argument, with each tensor of floats replaced by a copy that was computed from `anchor`."""
    copies = {}

    def copy(x):
        if isinstance(x, torch.Tensor) and x.dtype in (torch.float32, torch.float16, torch.bfloat16):
            storage = x.untyped_storage()
            if storage.data_ptr() not in copies:
                copies[storage.data_ptr()] = x.new_empty(0).set_(storage) * anchor
            return copies[storage.data_ptr()].as_strided(x.shape, x.stride(), x.storage_offset())
        if isinstance(x, ops.QuantizedTensor):
            return dataclasses.replace(x, scales=copy(x.scales))
        if isinstance(x, dict):
            return {name: copy(member) for name, member in x.items()}
        if isinstance(x, tuple | list):
            return getattr(type(x), "_make", type(x))([copy(member) for member in x])
        return x

    return copy(argument)


def changed_by(call, tensors):
    """Returns the result of `call()` and the tensors that it changed, after checking that each has a new version."""
    before = [(_bits(x), x._version) for x in tensors]
    result = call()
    changed = []
    for x, (bits, version) in zip(tensors, before, strict=True):
        if not torch.equal(_bits(x), bits):
            assert x._version > version
            changed.append(x)
    return result, changed


def assert_barred(tensors, anchor):
    for x in tensors:
        if x.is_floating_point() and x.numel():
            with pytest.raises(RuntimeError, match=NO_GRADIENT):
                torch.autograd.grad(x.float().sum(), anchor, retain_graph=True)

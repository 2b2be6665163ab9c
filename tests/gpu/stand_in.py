"""A GPU if there is one. Otherwise Triton's interpreter, and a model of what a CUDA graph does."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter

from tokenmill.engine import setup
from tokenmill.runtime.devices import forced, setting

REAL = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if REAL else torch.device("cpu")
_FLOATS = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
_FLOATS |= {tl.float8e4nv: torch.float8_e4m3fn}
_AS_BITS = {tl.bfloat16: (torch.int16, np.uint16), tl.float8e4nv: (torch.uint8, np.uint8)}  # NumPy lacks these


def _cast(builder, value, target, *rounding, plain=interpreter.InterpreterBuilder.cast_impl):
    """The interpreter truncates bfloat16 and rounds FP8's halves up. torch rounds both as the hardware does."""
    source, target = value.dtype.scalar, target.scalar
    if source not in _AS_BITS and target not in _AS_BITS:
        return plain(builder, value, target)
    x = torch.from_numpy(np.array(value.data))
    x = (x.view(_FLOATS[source]) if source in _AS_BITS else x).to(_FLOATS[target])
    data = x.view(_AS_BITS[target][0]).numpy().view(_AS_BITS[target][1]) if target in _AS_BITS else x.numpy()
    return interpreter.TensorHandle(data, target)


def _dot(builder, a, b, *others, plain=interpreter.InterpreterBuilder.create_dot):
    """It would multiply the bits of bfloat16 as integers."""
    a, b = (_cast(builder, x, tl.float32) if x.dtype.scalar in _FLOATS else x for x in (a, b))
    return plain(builder, a, b, *others)


def _splat(builder, target, value):
    """It would spread the result of a scalar comparison as integers, which are no mask."""
    return interpreter.TensorHandle(np.full(target.shape, value.data[0], value.data.dtype), value.dtype.scalar)


@contextlib.contextmanager
def _interpreter():
    patched, run = set(), interpreter.InterpretedFunction.run

    def launch(kernel, *arguments, **options):
        patched.clear()
        with np.errstate(all="ignore"):
            run(kernel, *arguments, **options)

    def call(function, *arguments, **options):
        """The interpreter sets up the language anew in every call, which would take most of the time."""
        if (library := function.fn.__module__.partition(".")[0]) not in patched:
            patched.add(library)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **options)

    with (
        mock.patch.multiple(interpreter.InterpreterBuilder, cast_impl=_cast, create_fp_to_fp=_cast, create_dot=_dot),
        mock.patch.object(interpreter.InterpreterBuilder, "create_splat", _splat),
        mock.patch.multiple(interpreter.InterpretedFunction, run=launch, __call__=call),
    ):
        yield


class ModelGraph(TorchDispatchMode):
    """A capture runs nothing. A replay repeats its launches and torch calls on the same memory, and nothing else."""

    def __init__(self):
        super().__init__()
        self.nodes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            self.nodes.append(lambda: func(*args, **kwargs))
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs)
        assert isinstance(result, torch.Tensor | list | tuple), f"{func} reads a tensor back to the host"
        if not func.is_view and "empty" not in func.__name__:
            self.nodes.append(lambda: result.copy_(func(*args, **kwargs)))
        return result

    @contextlib.contextmanager
    def capture(self, *pool_and_stream, **options):
        run = interpreter.InterpretedFunction.run

        def note(kernel, *arguments, **options):
            self.nodes.append(lambda: run(kernel, *arguments, **options))

        with self, mock.patch.object(interpreter.InterpretedFunction, "run", note):
            yield

    def replay(self):
        for node in self.nodes:
            node()


@contextlib.contextmanager
def on_gpu(device=DEVICE):
    """Inside, operators on `device` take the Triton kernels, and `LLM(device="cuda")` runs there."""
    if device.type == "cuda":
        yield
        return
    graphs = {"CUDAGraph": ModelGraph, "graph": ModelGraph.capture, "graph_pool_handle": tuple, "Stream": str}
    with (
        setting(forced, "triton"),
        _interpreter(),
        mock.patch.multiple(torch.cuda, **graphs),
        mock.patch.object(setup, "find_device", return_value=device),
    ):
        yield


class Copier:
    """Copies arguments to a device with their strides and overlaps, and the memory around them."""

    def __init__(self, device):
        self._device, self._storages, self._copies = device, {}, {}

    def __call__(self, x):
        if isinstance(x, torch.Tensor):
            return self._copies.setdefault(id(x), (x, self._tensor(x)))[1]
        if dataclasses.is_dataclass(x):
            return dataclasses.replace(
                x, **self({field.name: getattr(x, field.name) for field in dataclasses.fields(x)})
            )
        if isinstance(x, dict):
            return {name: self(value) for name, value in x.items()}
        if isinstance(x, tuple | list):
            return getattr(type(x), "_make", type(x))(map(self, x))
        return x

    def _tensor(self, x):
        storage = x.untyped_storage()
        if storage._cdata not in self._storages:
            whole = torch.empty(0, dtype=torch.uint8, device=x.device).set_(storage)
            self._storages[storage._cdata] = whole, whole.to(self._device, copy=True)
        copy = self._storages[storage._cdata][1].untyped_storage()
        return torch.empty(0, dtype=x.dtype, device=self._device).set_(copy, x.storage_offset(), x.shape, x.stride())

    def copy_back(self):
        for original, copy in self._storages.values():
            original.copy_(copy)

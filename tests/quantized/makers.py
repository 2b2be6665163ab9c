"""Writers of each maker's layout, by plain integer arithmetic that shares nothing with the readers.

A writer takes a float matrix [outputs, inputs]. It gives the stored tensors by suffix, and the values that they mean.
"""

import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch
from safetensors.torch import load_file, save_file

from ..engine.tiny import edit_json


class Maker(NamedTuple):
    settings: dict
    write: Callable
    bits: float  # that a weight may take in memory, scales included


def words(fields, bits, places=None):
    """Packs the last dimension into int32. Field i of a word takes the value at `places[i]` of its run."""
    each = 32 // bits
    runs = torch.nn.functional.pad(fields.long(), (0, -fields.shape[-1] % each)).unflatten(-1, (-1, each)).numpy()
    total = sum(runs[..., place] << bits * i for i, place in enumerate(places or range(each)))
    return torch.from_numpy(total.astype(np.uint32).view(np.int32))


def rounded(w, bits, group, symmetric, shuffled=False, dtype=torch.float16):
    """(unsigned codes, scales, zeros, each input's group, values)"""
    top, width = 2**bits - 1, w.shape[1]
    groups = (torch.randperm(width) if shuffled else torch.arange(width)) // (width if group == -1 else group)
    parts = [w[:, groups == index] for index in range(int(groups.max()) + 1)]
    low, high = (torch.stack([end(part, 1) for part in parts], 1) for end in (torch.amin, torch.amax))
    scales = (2 * torch.maximum(high, -low) if symmetric else high - low).div(top).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    if not symmetric:
        zeros[1, 0], zeros[2, 0] = 0, top  # the ends, where an offset of one wraps around
    codes = (w / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups]


def _gptq(w, bits, group_size, sym, desc_act, checkpoint_format):
    codes, scales, zeros, groups, values = rounded(w, bits, group_size, sym, desc_act)
    qzeros = words(zeros.T, bits)
    if checkpoint_format == "gptq":
        qzeros -= words(torch.ones(32 // bits), bits)
    return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}, values


def gptq(bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    settings = dict(locals())
    extra = (16 if sym else 64) / (group_size if 0 < group_size < 128 else 128)
    return Maker({"quant_method": "gptq", **settings}, partial(_gptq, **settings), bits + extra)


def awq(group=32):
    def write(w):
        codes, scales, zeros, _, values = rounded(w, 4, group, False)
        qweight, qzeros = (words(part.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for part in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return Maker(settings, write, 4 + 64 / group)


def _fp8(w, block, suffix):
    height, length = block or w.shape
    peaks = torch.tensor([[part.abs().max() for part in band.split(length, 1)] for band in w.split(height)])
    scales = peaks / 448 * 2 ** torch.randint(3, peaks.shape)  # far apart, so that a neighbour's is noticed
    spread = torch.kron(scales, torch.ones(height, length))[: w.shape[0], : w.shape[1]]
    codes = (w / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, suffix: scales if block else scales.squeeze()}, codes.float() * spread


def fp8(block=(128, 128)):
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return Maker(settings, partial(_fp8, block=block, suffix="weight_scale_inv" if block else "weight_scale"), 9)


def _compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def compressed(bits=4, group=32, symmetric=True, actorder=None, packed=True):
    def write(w):
        codes, scales, zeros, groups, values = rounded(w, bits, group, symmetric, bool(actorder), torch.bfloat16)
        if packed:
            stored = {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(w.shape)}
            zeros = words(zeros.T, bits).T
        else:
            stored, zeros = {"weight": (codes - 2 ** (bits - 1)).char()}, (zeros - 2 ** (bits - 1)).char()
        stored |= {} if symmetric else {"weight_zero_point": zeros}
        stored |= {"weight_g_idx": groups.int()} if actorder else {}
        return stored | {"weight_scale": scales}, values

    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "actorder": actorder}
    weights |= {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    inputs = None if packed else {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
    settings = _compressed("pack-quantized" if packed else "int-quantized", weights, inputs)
    return Maker(settings, write, bits + (16 if symmetric else 64) / (128 if group == -1 else group))


def compressed_fp8(block):
    weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": block}
    return Maker(_compressed("float-quantized", weights), partial(_fp8, block=block, suffix="weight_scale"), 9)


def hadamard(size):
    """Sylvester's matrix of ones and minus ones."""
    return torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)])


def _scattered(codes, places, bits):
    """The bytes that have the code [output, input] at the place `places(output, input)`, counted in codes."""
    flat = torch.zeros(codes.numel(), dtype=torch.long)
    flat[places(torch.arange(len(codes))[:, None], torch.arange(codes.shape[1]))] = codes.long() % 2**bits
    return words(flat, bits).view(torch.int8)


def paddle_order(kind, codes):
    """Signed codes [outputs, inputs], as `weight_quantize` stores them."""
    outputs, inputs = codes.shape

    def tiled(n, k, together):
        return n // together * together * inputs + k // 64 * together * 64 + n % together * 64 + k % 64

    def wint8(n, k):
        return tiled(n, k // 16 * 16 + k % 8 * 2 + k // 8 % 2, 2)

    def wint4(n, k):
        k = k // 32 * 32 + k // 2 % 4 * 8 + k // 8 % 4 * 2 + k % 2
        return tiled(n, k // 8 * 8 + k % 2 * 4 + k // 2 % 4, 4)

    def w4a8(n, k):
        k = k // 32 * 32 + k // 4 % 4 * 8 + k // 16 % 2 * 4 + k % 4
        return tiled(n, k // 8 * 8 + k % 4 * 2 + k // 4 % 2, 4)

    def w4afp8(n, k):
        return n * inputs + k // 64 * 64 + k % 32 * 2 + 1 - k // 32 % 2

    places, zero, bits = {
        "wint8": (wint8, 128, 8),
        "wint4": (wint4, 8, 4),
        "w4a8": (w4a8, 0, 4),
        "w4afp8": (w4afp8, 7, 4),
    }[kind]
    return _scattered(codes + zero, places, bits).view(-1, inputs if kind.startswith("wint") else outputs)


def fastdeploy(w, peak, block=0, permuted_for=None):
    """W4A8 or W4AFP8. With a `block`, the stored matrix undoes the Hadamard transform of its inputs."""
    turn = torch.block_diag(*[hadamard(block)] * (w.shape[1] // block)) if block else torch.eye(w.shape[1])
    w = w @ turn / (block or 1)
    peaks = w.abs().amax(1)
    codes = (w / peaks[:, None] * 7).round()
    pairs = (codes[:, 0::2] % 16 + 16 * (codes[:, 1::2] % 16)).byte().view(torch.int8)
    stored = {"quant_weight": pairs.T, "weight_scale": peaks, "activation_scale": torch.tensor([peak])}
    if permuted_for:
        n = torch.arange(len(w))
        shuffled = peaks[n // 16 * 16 + n % 16 // 2 + n % 2 * 8]
        stored = {
            "quant_weight": paddle_order(permuted_for, codes),
            "weight_scale": (peaks / (127 * 112) if permuted_for == "w4a8" else shuffled * 512 / (448 * 7)) * peak,
            "activation_scale": torch.tensor([1 / peak]),
        }
    return stored, codes * peaks[:, None] / 7 @ turn


def fastdeploy_weight_only(w, kind):
    if kind == "block_wise_fp8":
        scales = torch.nn.functional.max_pool2d(w.abs()[None], 128, ceil_mode=True)[0] / 448
        each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(w), : w.shape[1]]
        codes = (w / each).to(torch.float8_e4m3fn)
        return {"quant_weight": codes.view(torch.int8).T, "weight_scale": scales.T}, codes.float() * each
    top = 127 if kind == "wint8" else 7
    scales = (w.abs().amax(1) / top).bfloat16()
    codes = (w / scales[:, None]).round().clamp(-top, top)
    return {"quant_weight": paddle_order(kind, codes), "weight_scale": scales}, codes * scales[:, None]


def save(source, folder, tensors, **settings):
    """A copy of the checkpoint `source`, with other tensors and settings."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    if any(tensor.dtype == torch.uint16 for tensor in tensors.values()):  # Paddle's
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        safetensors.numpy.save_file(arrays, folder / "model.safetensors", metadata={"format": "np"})
    else:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    edit_json(folder / "config.json", **settings)
    return folder


def write_pair(source, parent, settings, writer_for):
    """(quantised checkpoint, its float twin). `writer_for` takes a projection's name, and gives None to keep floats."""
    stored, twin = {}, load_file(source / "model.safetensors")
    for name, tensor in twin.items():
        module = name.removesuffix(".weight")
        if tensor.ndim == 2 and "_proj" in name and (write := writer_for(module)):
            parts, twin[name] = write(tensor)
            stored |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
        else:
            stored[name] = tensor
    return save(source, parent / "coded", stored, quantization_config=settings), save(source, parent / "twin", twin)


def write_as(maker, source, parent):
    return write_pair(source, parent, maker.settings, lambda module: maker.write)

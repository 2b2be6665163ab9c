"""Packs codes and scales into the lines that `codec` describes, and unpacks them again, with torch."""

import torch
from torch.nn.functional import pad

from .activations import SPAN
from .codec import E8M0, STEP, WeightFormat

PANEL = 16


def to_panels(rows: torch.Tensor, out: torch.Tensor) -> None:
    """Copies [rows, lines, ...] into `out` [panels, lines, PANEL, ...]. Its padding rows stay as they are."""
    whole, rest = divmod(len(rows), PANEL)
    out[:whole].copy_(rows[: whole * PANEL].unflatten(0, (whole, PANEL)).transpose(1, 2))
    if rest:
        out[whole, :, :rest].copy_(rows[whole * PANEL :].transpose(0, 1))


def pack_codes(codes: torch.Tensor, format: WeightFormat) -> torch.Tensor:
    """Packs uint8 codes [rows, padded width] into int32 [rows, lines]. A step's four codes move as one word."""
    if not codes.is_contiguous() or codes.storage_offset() % STEP:
        codes = codes.clone(memory_format=torch.contiguous_format)
    words = codes.view(-1).view(torch.int32).view(len(codes), codes.shape[1] // STEP)
    if format.bits == 8:
        return words
    steps = words.unflatten(1, (-1, SPAN // STEP)).movedim(2, 0).contiguous()
    lines = words.new_zeros((format.bits, *steps.shape[1:]))
    for plane in format.planes:
        fields = (steps >> plane.low if plane.low else steps) & plane.mask
        for step, field in enumerate(fields):
            line, shift = plane.place(step)
            lines[line].add_(field, alpha=1 << shift)  # in one pass; no two fields overlap
    return lines.movedim(0, 2).flatten(1)


def unpack_codes(lines: torch.Tensor, format: WeightFormat) -> torch.Tensor:
    """Unpacks uint8 [rows, lines, STEP] into codes [rows, padded width]: uint8 below 8 bits, else int8 or FP8."""
    if format.bits == 8:
        return lines.flatten(1).view(torch.float8_e4m3fn if format.floating else torch.int8)
    spans = lines.unflatten(1, (-1, format.bits))
    codes = lines.new_zeros(())
    for plane in format.planes:
        line, shift = plane.place(torch.arange(SPAN // STEP, device=lines.device))
        codes = codes | (spans[:, :, line] >> shift.byte()[:, None] & (1 << plane.width) - 1) << plane.low
    return codes.flatten(1)


def scale_storage(format: WeightFormat) -> torch.dtype:
    """Returns the dtype of the tensors that hold a format's packed scales and minimums."""
    return torch.int8 if format.block else torch.uint8 if format.dtype == E8M0 else format.dtype


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """Returns the bfloat16 values of uint8 E8M0 codes. The code 255, which means NaN, becomes infinity."""
    return (exponents.to(torch.int16) << 7).clamp_(min=1 << 6).view(torch.bfloat16)  # 2^-127 is subnormal


def _super_and_sub_scales(scales: torch.Tensor, format: WeightFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns views of packed `scales`: floats [panels, blocks, PANEL] and int8 [panels, blocks, lines, PANEL]."""
    blocks = scales.unflatten(1, (-1, format.lines_per_block))
    first = format.super_scale_lines
    return blocks[:, :, :first].flatten(2).view(format.dtype), blocks[:, :, first:]


def pack_scales(rows: torch.Tensor, out: torch.Tensor, format: WeightFormat) -> None:
    """Writes floats [rows, groups], or with super-blocks [rows, groups, 2], into `out` [panels, lines, PANEL]."""
    if not format.block:
        rows = rows.bfloat16().view(torch.int16) >> 7 if format.dtype == E8M0 else rows
        to_panels(pad(rows, (0, out.shape[1] - rows.shape[1])), out)
        return
    super_scales, sub_scales = _super_and_sub_scales(out, format)
    groups = format.groups_per_block
    blocks = -(-rows.shape[1] // groups)  # any after these hold only padding
    to_panels(rows[:, ::groups, 0], super_scales[:, :blocks])
    values = pad(rows[..., 1], (0, -rows.shape[1] % groups)).unflatten(1, (-1, groups))
    if format.sub_scale == "e4m3":
        values = values.to(torch.float8_e4m3fn).view(torch.int8)
    elif format.sub_scale == "uint4":
        values = pad(values.to(torch.int8), (0, groups % 2))
        values = values[..., 0::2] | values[..., 1::2] << 4
    to_panels(values, sub_scales[:, :blocks].transpose(2, 3))


def unpack_scales(scales: torch.Tensor, format: WeightFormat, rows: torch.Tensor) -> torch.Tensor:
    """Returns some `rows` of what `pack_scales` was given, with any groups that pad them."""
    panel = rows // PANEL
    lane = rows % PANEL
    if not format.block:
        return powers_of_two(scales[panel, :, lane]) if format.dtype == E8M0 else scales[panel, :, lane]
    super_scales, sub_scales = _super_and_sub_scales(scales, format)
    values = sub_scales[panel, :, :, lane]
    if format.sub_scale == "e4m3":
        values = values.view(torch.float8_e4m3fn)
    elif format.sub_scale == "uint4":
        values = torch.stack([values & 15, values >> 4 & 15], 3).flatten(2)[..., : format.groups_per_block]
    pairs = torch.broadcast_tensors(super_scales[panel, :, lane, None], values.to(format.dtype))
    return torch.stack(pairs, 3).flatten(1, 2)


def decode(
    format: WeightFormat, size: int, dtype: torch.dtype, codes: torch.Tensor, *factors: torch.Tensor
) -> torch.Tensor:
    """Returns the values of `codes` [rows, width] in groups of `size`. `factors` are their scales and any minimums."""
    values = format.levels(codes, torch.promote_types(dtype, torch.float32))
    width = values.shape[1]
    groups: torch.Tensor = (pad(values, (0, -width % size)) if width % size else values).unflatten(1, (-1, size))
    scales, *minimums = ((one.float().prod(2) if format.block else one.float())[..., None] for one in factors)
    groups *= scales / format.divisor
    for minimum in minimums:
        groups += minimum
    return groups.flatten(1)[:, :width].to(dtype)

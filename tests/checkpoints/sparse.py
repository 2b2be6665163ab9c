"""Safetensors files of any size that take no room on the disk."""

import json
import math

from ..engine.tiny import edit_json


def add_zeros(file, shapes):
    """Appends bfloat16 tensors to a file, or makes one."""
    content = file.read_bytes() if file.exists() else (2).to_bytes(8, "little") + b"{}"
    length = int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8 : 8 + length]), content[8 + length :]
    end = len(data)
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    encoded = json.dumps(header).encode()
    with file.open("wb") as stream:
        stream.write(len(encoded).to_bytes(8, "little") + encoded + data)
        stream.truncate(8 + len(encoded) + end)


def enlarge(folder):
    """Turns a Llama into one of 40.7 GB: 20.3 billion weights, 0.27 of them in the embedding and the head."""
    hidden, inner, vocabulary, layers = 4096, 14336, 32768, 92
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary, "num_hidden_layers": layers}
    edit_json(folder / "config.json", num_attention_heads=32, num_key_value_heads=8, head_dim=128, **sizes)
    layer = {f"self_attn.{part}_proj": [hidden if part in "qo" else 1024, hidden] for part in "qkvo"}
    layer |= {"mlp.gate_proj": [inner, hidden], "mlp.up_proj": [inner, hidden], "mlp.down_proj": [hidden, inner]}
    layer |= {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden], "model.norm": [hidden]}
    (folder / "model.safetensors").unlink()
    add_zeros(folder / "model.safetensors", {f"{name}.weight": shape for name, shape in shapes.items()})
    return folder

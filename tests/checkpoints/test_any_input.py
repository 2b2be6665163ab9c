"""Whatever a checkpoint's files hold, it loads or gets an error of our own that names it."""

import contextlib
import copy
import functools
import json
import re
import shutil
import struct
import traceback
from pathlib import Path

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tokenmill
from tokenmill import ops
from tokenmill.checkpoints import Checkpoint, limits
from tokenmill.checkpoints.storage import WeightFile
from tokenmill.layers import Loader
from tokenmill.models import family_of
from tokenmill.quantize import Recipe, quantize

from ..docs import text_of
from ..engine.families import FAMILIES, write_family
from ..engine.tiny import write_model
from ..gguf.convert import Contents, convert, quantized, tiny_model
from ..quantized import test_fastdeploy
from ..quantized.makers import awq, compressed, compressed_fp8, fp8, gptq, write_as

PACKAGE = Path(tokenmill.__file__).parent
ABSENT = object()
NUMBERS = [0, 1, -1, 2, 3, 16, 64, 1000, 4096, 2**20, 2**31 - 1, 2**31, 2**63 - 1, 0.5, 1.0, 1e9, 1e30, 1e-30]
SCALARS = [*NUMBERS, torch.nan, torch.inf, True, False, "", "x", "yarn", "linear"]
JSON_VALUES = st.recursive(
    st.sampled_from([*SCALARS, None, 10**400, 1e300, "../x", "\0", "\ud800", "F32", "U8", "F4", "re:(", "group"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["", "type", "factor"]), inner),
    max_leaves=3,
)
EDITS = st.lists(
    st.tuples(st.integers(0, 9999), st.sampled_from([ABSENT, *NUMBERS]) | JSON_VALUES), min_size=1, max_size=2
)
PATCHES = st.lists(
    st.tuples(
        st.integers(0, 2**20),
        st.binary(min_size=1, max_size=4) | st.sampled_from([b"\xff" * 8, b"\0" * 8, b"\xff\x7f", b"9", b"-", b"\t"]),
    ),
    min_size=1,
    max_size=3,
)
# Keys that the tiny configs lack.
OPTIONAL = ["rope_scaling", "rope_theta", "text_config", "quantization_config", "transformers_weights", "layer_types"]
OPTIONAL += ["partial_rotary_factor", "num_nextn_predict_layers", "sliding_window", "quantization"]
GGUF_KEYS = ["general.alignment", "general.type", "split.no", "split.count", "split.tensors.count"]
GGUF_MODEL_KEYS = ["expert_count", "rope.scaling.type", "rope.scaling.factor", "rope.scaling.yarn_beta_fast"]
GGUF_MODEL_KEYS += ["attention.sliding_window_pattern", "attention.key_length", "rope.dimension_count"]


def assert_loads_or_is_refused(path):
    try:
        checkpoint = Checkpoint(path)
        if checkpoint.gguf_file:
            checkpoint.tokenizer()
        if (family := family_of(checkpoint.config)) is None:
            return
        model = family(checkpoint.config)
        model.held(checkpoint.inventory())
        with ops.use_reference():
            model.load(Loader(tensors := checkpoint.tensors(), None, lambda name: None))
            model.set_context(8)
            model.prepare(8)
        tensors.unread()
    except (ValueError, FileNotFoundError) as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        if not (Path(origin.filename).is_relative_to(PACKAGE) and origin.line.startswith("raise ")):
            raise
        if str(path) not in str(error) or len(str(error)) > 10_000:
            raise


def _places(values):
    """Each (container, key) at any depth."""
    for key in values if isinstance(values, dict) else range(len(values)):
        yield values, key
        if isinstance(values[key], dict | list):
            yield from _places(values[key])


def edited(values, edits):
    values = copy.deepcopy(values)
    for place, value in edits:
        places = list(_places(values))
        container, key = places[place % len(places)]
        if value is ABSENT:
            del container[key]
        else:
            container[key] = copy.deepcopy(value)
    return values


def patched(content, patches, within):
    content = bytearray(content)
    for place, patch in patches:
        content[place % within : place % within + len(patch)] = patch
    return content


@contextlib.contextmanager
def holding(file, content):
    original = file.read_bytes()
    file.write_bytes(content)
    try:
        yield
    finally:
        file.write_bytes(original)


def split(file):
    """(header, data) of a safetensors file."""
    content = file.read_bytes()
    length = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + length]), content[8 + length :]


def joined(header, data):
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data


MAKERS = {
    "gptq": gptq(sym=False, desc_act=True)._replace(
        settings=gptq(sym=False, desc_act=True).settings | {"dynamic": {r"+:.*\.0\..*": {"bits": 4}}}
    ),
    "awq": awq(),
    "fp8": fp8([32, 32]),
    "compressed": compressed(symmetric=False, actorder="group"),
    "compressed int8": compressed(8, -1, packed=False),
    "compressed fp8": compressed_fp8([32, 32]),
}
READERS = [*MAKERS, "fastdeploy", "tokenmill"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder of a tiny checkpoint of a family, or of a quantised reader."""

    @functools.cache
    def write(kind):
        parent = tmp_path_factory.mktemp("any")
        if kind == "llama":
            return write_model(parent, hidden_size=96, intermediate_size=64, num_hidden_layers=1)
        if kind in FAMILIES:
            return write_family(parent, kind)
        if kind in MAKERS:
            return write_as(MAKERS[kind], write("llama"), parent)[0]
        if kind == "fastdeploy":
            source = write_family(parent / "source", "ernie4_5_moe", moe_intermediate_size=64)
            return test_fastdeploy.write_pair(source, parent, "w4a8")[0]
        with ops.use_reference():
            quantize(write("llama"), parent, Recipe("q4_0"), "some text")
        return parent

    return write


@pytest.mark.parametrize("family", ["llama", *FAMILIES])
@settings(max_examples=20)
@given(edits=EDITS)
def test_config(written, family, edits):
    file = written(family) / "config.json"
    values = dict.fromkeys(OPTIONAL) | json.loads(file.read_text())
    with holding(file, json.dumps(edited(values, edits)).encode()):
        assert_loads_or_is_refused(file.parent)


@pytest.mark.parametrize("reader", READERS)
@settings(max_examples=25)
@given(edits=EDITS)
def test_quantization_config(written, reader, edits):
    file = written(reader) / "config.json"
    values = json.loads(file.read_text())
    values["quantization_config"] = edited(values["quantization_config"], edits)
    with holding(file, json.dumps(values).encode()):
        assert_loads_or_is_refused(file.parent)


@pytest.mark.parametrize("reader", ["llama", *READERS])
@settings(max_examples=25)
@given(
    place=st.integers(0, 9999),
    change=st.sampled_from(["drop", "flatten", "turn", "empty", "F32", "BF16", "I32", "I64", "U8", "F8_E4M3", "F4"])
    | st.sampled_from([b"\0", b"\xff", b"\x7f", b"\x80", b"\x01"]),
)
def test_a_tensor_of_another_type_shape_or_content(written, reader, place, change):
    [file] = written(reader).glob("*.safetensors")
    header, data = split(file)
    name = sorted(header.keys() - {"__metadata__"})[place % (len(header) - 1)]
    fields = header[name]
    begin, end = fields["data_offsets"]
    if isinstance(change, bytes):
        data = data[:begin] + change * (end - begin) + data[end:]
    elif change in ("drop", "empty"):
        header["other"] = header.pop(name)
        header |= {name: fields | {"shape": [0], "data_offsets": [0, 0]}} if change == "empty" else {}
    elif change in ("flatten", "turn"):
        fields["shape"] = fields["shape"][::-1] if change == "turn" else [torch.Size(fields["shape"]).numel()]
    else:
        fields["dtype"] = change
    with holding(file, joined(header, data)):
        assert_loads_or_is_refused(file.parent)


@given(edits=EDITS)
def test_safetensors_header(written, edits):
    header, data = split(file := written("llama") / "model.safetensors")
    with holding(file, joined(edited(header, edits), data)):
        assert_loads_or_is_refused(file.parent)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@given(patches=PATCHES)
@example(patches=[(0, b"\xff" * 8)])
@example(patches=[(0, b"version ")])
def test_bytes(written, name, patches):
    content = (file := written("llama") / name).read_bytes()
    with holding(file, patched(content, patches, within=min(len(content), 1400))):
        assert_loads_or_is_refused(file.parent)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("shards"), shard_size="200KB", num_hidden_layers=1)
    return folder / "model.safetensors.index.json"


@given(edits=EDITS)
def test_index(index, edits):
    with holding(index, json.dumps(edited(json.loads(index.read_text()), edits)).encode()):
        assert_loads_or_is_refused(index.parent)


@pytest.mark.parametrize("depth", [65, 900, 100_000])
@pytest.mark.parametrize("name", ["config.json", "quantize_config.json", "model.safetensors"])
def test_deep_nesting(written, tmp_path, name, depth):
    folder = shutil.copytree(written("llama"), tmp_path / "model")
    nested = b'{"a":' + b"[" * depth + b"]" * depth + b"}"
    (folder / name).write_bytes(nested if name.endswith(".json") else len(nested).to_bytes(8, "little") + nested)
    with pytest.raises(ValueError, match=f"{name}.* is nested more than 64 levels deep"):
        Checkpoint(folder).tensors()


@pytest.fixture(scope="module")
def converted():
    @functools.cache
    def make(family):
        experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}
        contents = convert(tiny_model(family, **experts | {"num_local_experts": 3, "intermediate_size": 32}))
        if family == "llama":
            contents.tensors["blk.1.ffn_down.weight"] = quantized(contents.tensors["blk.1.ffn_down.weight"], Type.Q4_0)
        return contents

    return make


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf") / "model.gguf"


def _gguf_value(value):
    """Its type, and its bytes."""
    if isinstance(value, list):
        kind, _ = _gguf_value(value[0])
        return 9, struct.pack("<IQ", kind, len(value)) + b"".join(_gguf_value(one)[1] for one in value)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value)) + value.encode()
    kind, code = {bool: (7, "?"), int: (11, "q"), float: (6, "f")}[type(value)]
    return kind, struct.pack(f"<{code}", value)


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe", "gemma3_text"])
@settings(max_examples=30)
@given(place=st.integers(0, 9999), value=st.sampled_from(SCALARS), length=st.sampled_from([0, 0, 1, 2, 331]))
def test_gguf_metadata(converted, gguf_file, family, place, value, length):
    whole = converted(family)
    keys = [*whole.metadata, *GGUF_KEYS, *(f"{whole.architecture}.{key}" for key in GGUF_MODEL_KEYS)]
    key = keys[place % len(keys)]
    kind, encoded = _gguf_value([value] * length if length else value)
    pair = _gguf_value(key)[1] + struct.pack("<I", kind) + encoded
    # The writer refuses odd values. So it writes a string that is 32 bytes longer, whose place the pair takes.
    metadata = whole.metadata | {"hole": "?" * (len(pair) + 8)}
    metadata.pop(key, None)
    content = Contents(whole.architecture, metadata, whole.tensors).write(gguf_file).read_bytes()
    hole = _gguf_value("hole")[1] + struct.pack("<I", 8) + _gguf_value(metadata["hole"])[1]
    assert hole in content
    gguf_file.write_bytes(content.replace(hole, pair))
    assert_loads_or_is_refused(gguf_file)


@pytest.fixture(scope="module")
def gguf_layout(converted, gguf_file):
    """The bytes of a file, and the places in its header that are not within the long lists of its vocabulary."""
    reader = GGUFReader(converted("llama").write(gguf_file))
    starts = [*(field.offset for field in reader.fields.values()), reader.tensors[0].field.offset]
    places = {place for start in starts for place in range(start, start + 64)}
    return gguf_file.read_bytes(), sorted(places | set(range(starts[-1], reader.data_offset)))


@settings(max_examples=250)
@given(patches=PATCHES)
def test_gguf_bytes(gguf_file, gguf_layout, patches):
    content, places = gguf_layout
    patches = [(places[place % len(places)], patch) for place, patch in patches]
    gguf_file.write_bytes(patched(content, patches, within=len(content)))
    assert_loads_or_is_refused(gguf_file)


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("model.safetensors", struct.pack("<Q", 2**31), "header is larger than 100000000 bytes"),
        ("config.json", b"{", "is larger than 100000000 bytes"),
        ("model.gguf", struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, 2**31), "runs past the first 100000000 bytes"),
        ("model.gguf", struct.pack("<4sIQQQIIQ", b"GGUF", 3, 0, 1, 0, 9, 0, 2**24), "more than 8388608 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_huge_header_in_a_file_that_has_room_for_it(written, tmp_path, name, start, message):
    folder = shutil.copytree(written("llama"), tmp_path / "model")
    with (folder / name).open("wb") as stream:
        stream.write(start)
        stream.truncate(2**32)
    with pytest.raises(ValueError, match=message):
        Checkpoint(folder / name if name.endswith(".gguf") else folder).tensors()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_exactly_the_bit_patterns_that_are_not_finite_are_refused(tmp_path, dtype):
    bits = 8 * dtype.itemsize
    values = torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1)).to(getattr(torch, f"int{bits}")).view(dtype)
    finite = values.float().isfinite()
    octets = values.view(torch.uint8).view(-1, dtype.itemsize)
    (path := tmp_path / "values").write_bytes(torch.cat([octets[finite], octets[~finite]]).numpy().tobytes())
    file, count = WeightFile.at(path), int(finite.sum())
    assert torch.equal(file.read("x", 0, [count], dtype).float(), values.float()[finite])
    for index in range(count, len(values)):
        with pytest.raises(ValueError, match="x holds NaN or infinity"):
            file.read("x", index * dtype.itemsize, [1], dtype)


def test_the_manual_lists_every_limit():
    table = text_of("docs/models.md").partition("## Limits")[2].partition("\n## ")[0]
    listed = [int(number.replace(",", "")) for number in re.findall(r"\| ([\d,]+) \|$", table, re.MULTILINE)]
    assert listed == [value for name, value in vars(limits).items() if name.isupper() and isinstance(value, int)]

"""Images as they are really saved, bad ones, their sizes, and their way through a chat template."""

import base64
import contextlib
import http.server
import io
import struct
import threading
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tokenmill import LLM, limits
from tokenmill.chat import ChatEncoder, InvalidChat
from tokenmill.checkpoints import Config, Tokenizer
from tokenmill.images import ImageReader
from tokenmill.images.decoding import decode, open_image
from tokenmill.images.tiled import Idefics3Processor, Llama4Processor
from tokenmill.images.whole import Gemma4Processor, PixtralProcessor, SmartResize

from .families import FIRST_ADDED
from .pictures import TALL, WIDE, asking, data_url, noise, saved

USUAL = Config({}, "settings")
ANY_SIZE = 1 << 30


def pixels(content):
    return np.asarray(decode(open_image(content)))


@pytest.mark.parametrize("format", ["PNG", "WEBP", "BMP"])
def test_lossless_formats(format):
    assert np.array_equal(pixels(saved(WIDE, format, lossless=True)), WIDE)


@pytest.mark.parametrize("format", ["JPEG", "MPO", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(format, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    content = saved(WIDE, format, exif=exif, **{"save_all": True, "append_images": [TALL]} if format == "MPO" else {})
    assert pixels(content).shape == ((170, 90, 3) if orientation > 4 else (90, 170, 3))
    assert np.array_equal(pixels(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_damaged_exif_is_passed_over(format):
    for exif in (b"Exif\0\0no TIFF header", b"Exif\0\0II*\0\x08\0\0\0\x09\0"):
        assert np.array_equal(pixels(saved(WIDE, format, exif=exif)), pixels(saved(WIDE, format)))


def test_transparency_lies_over_white():
    palette = Image.new("P", (2, 2))
    palette.putpalette([0, 0, 0])
    clear = [saved(Image.new(mode, (2, 2))) for mode in ("RGBA", "LA")]
    clear += [saved(palette, format, transparency=0) for format in ("PNG", "GIF")]
    clear += [saved(Image.new("RGB", (2, 2)), transparency=(0, 0, 0)), saved(Image.new("I;16", (2, 2)), transparency=0)]
    assert all((pixels(content) == 255).all() for content in clear)
    assert pixels(saved(Image.new("RGBA", (1, 1), (255, 0, 0, 128)))).tolist() == [[[255, 127, 127]]]


def test_other_modes_become_rgb():
    deep = Image.fromarray(np.array([[0, 32768, 65535]], np.uint16))
    assert pixels(saved(deep))[0, :, 0].tolist() == [0, 128, 255]
    assert pixels(saved(Image.new("1", (1, 1), 1))).tolist() == [[[255] * 3]]
    assert pixels(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"))[0, 0].tolist() == [255, 0, 0]
    red, blue = (Image.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
    assert np.array_equal(pixels(saved(red, "GIF", save_all=True, append_images=[blue])), red)


def png_that_claims(width, height):
    content = bytearray(saved(noise(1, 1)))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.fixture(scope="module")
def chat(seeing):
    return LLM(seeing("qwen2_5_vl"))._loaded.chat


def by_url(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


BAD = [
    (data_url(b""), "it is empty"),
    (data_url(saved(WIDE)[:300]), "truncated"),
    (data_url(saved(WIDE, "JPEG")[:-300]), "truncated"),
    (data_url(saved(WIDE, "TIFF")), "no PNG, JPEG"),
    (data_url(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"), "no PNG, JPEG"),
    (data_url(png_that_claims(9000, 9000)), "9000 x 9000 pixels"),
    (data_url(png_that_claims(30000, 30000)), "too large"),
    (data_url(png_that_claims(40000, 1)), "on a side"),
    (data_url(noise(1, 300)), "200 times"),
    ("data:image/png;base64,a$bc", "not valid base64"),
    ("data:image/png,abc", "must have the form"),
    ("file:///no/such.png", "must be a data: URL"),
    (__file__, "must be a data: URL"),
]


@pytest.mark.parametrize(("url", "cause"), BAD, ids=range(len(BAD)))
def test_a_bad_image_is_named(chat, url, cause):
    with pytest.raises(InvalidChat, match=cause) as caught:
        chat.encode(asking(WIDE, "?", by_url(url)))
    assert caught.value.field == "messages[0].content[2]"


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP"]),
    st.lists(st.tuples(st.integers(0, 120), st.integers(0, 255))),
)
def test_a_damaged_file_is_read_or_refused(format, changes):
    content = bytearray(saved(noise(9, 12), format))
    for place, value in changes:
        content[place % len(content)] = value
    with contextlib.suppress(ValueError):
        picture = open_image(bytes(content))
        assert picture.width * picture.height > 1e6 or decode(picture).mode == "RGB"


def test_limits_and_other_media(chat, monkeypatch):
    with pytest.raises(InvalidChat, match="256 images"):
        chat.encode(asking(*[WIDE] * 257))
    monkeypatch.setattr(limits, "CONVERSATION_PIXELS", 20000)
    with pytest.raises(InvalidChat, match=r"content\[1\].* pixels in all"):
        chat.encode(asking(WIDE, TALL))
    for kind in ("video", "input_audio"):
        with pytest.raises(InvalidChat, match=f"type {kind}, but video and audio are not supported"):
            chat.encode(asking({"type": kind}))
    with pytest.raises(InvalidChat, match="must be parts of its content"):
        chat.encode([{"role": "user", "content": "?", "images": [WIDE]}])


def digests(chat, messages):
    return [image.digest for image, _ in chat.encode_with_images(messages).images]


def test_every_way_to_give_an_image_gives_the_same(chat, tmp_path):
    WIDE.save(file := tmp_path / "named wrongly.jpg", "PNG")
    content = file.read_bytes()
    urls = [base64.encodebytes(content).decode(), base64.urlsafe_b64encode(content).decode().rstrip("=")]
    parts = [by_url(f"data:image/jpeg;base64,{url}") for url in urls]
    parts += [{"type": "image", "image": str(file)}, {"type": "image_url", "image_url": data_url(WIDE)}]
    assert len({*digests(chat, asking(WIDE, file, content, Image.open(file), *parts))}) == 1


def test_low_detail_shrinks(seeing):
    chat = LLM(seeing("qwen2_5_vl"))._loaded.chat
    chat.take_images(ImageReader(SmartResize(USUAL, 28), FIRST_ADDED, None, ()))
    counts = [
        chat.encode(asking(by_url(data_url(noise(700, 700)), detail=d))).count(FIRST_ADDED) for d in ("auto", "low")
    ]
    assert counts == [25 * 25, 18 * 18]


def test_a_typed_marker_stays_text(chat):
    ids, [(_, [span])] = chat.encode_with_images(asking("<|image_pad|>", WIDE, "<|image_pad|>"))
    assert [index for index, token in enumerate(ids) if token == FIRST_ADDED] == [*span]
    with pytest.raises(ValueError, match="lone surrogate"):
        chat.encode(asking("\udfff\ue000", WIDE))


def with_template(seeing, chat, source):
    other = ChatEncoder(Tokenizer(seeing("qwen2_5_vl")).with_template(source))
    other.take_images(chat.image_reader)
    return other


def test_a_template_that_drops_an_image_is_an_error(seeing, chat):
    with pytest.raises(InvalidChat, match="0 times for 1 images"):
        with_template(seeing, chat, "{% for m in messages %}{{ m.content }}{% endfor %}").encode(asking(WIDE))


def test_images_in_results_keep_their_order_under_a_template_that_shows_only_the_users(seeing, chat):
    source = (
        "{% for m in messages %}{{ m.role }}: {% for call in m.tool_calls or [] %}<tool_call>{{ call | tojson }}"
        "</tool_call>{% endfor %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '<|image_pad|>' if part.type == 'image' and m.role == 'user' else part.text }}{% endfor %}{% endif %}"
        "{% endfor %}"
    )
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [
        {**asking("shot", picture)[0], "role": "tool", "tool_call_id": name}
        for name, picture in (("b", TALL), ("a", WIDE))
    ]
    messages = [*asking("?"), {"role": "assistant", "tool_calls": calls}, *results]
    for encoder in (chat, with_template(seeing, chat, source)):
        assert digests(encoder, messages) == digests(chat, asking(TALL, WIDE))


@contextlib.contextmanager
def image_host():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            _, moved, target = self.path.partition("?to=")
            self.send_response(302 if moved else 404 if "missing" in self.path else 200)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(saved(WIDE))

        def log_message(self, *arguments):
            pass

    asked = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_only_allowed_hosts_are_asked(seeing, chat, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with image_host() as (host, asked), image_host() as (other, asked_elsewhere):
        with pytest.raises(InvalidChat, match="not fetched from"):
            chat.encode(asking(by_url(f"http://{host}/a")))
        assert not asked
        allowing = LLM(seeing("qwen2_5_vl"), allowed_media_domains=[host])._loaded.chat
        assert digests(allowing, asking(by_url(f"http://{host}/a?to=/b"))) == digests(chat, asking(WIDE))
        refused = {f"{other}/a": "not fetched", f"{host}/?to=http://{other}/": "not fetched", f"{host}/missing": "404"}
        for url, cause in (refused | {f"{host}@{other}/": "user name"}).items():
            with pytest.raises(InvalidChat, match=cause):
                allowing.encode(asking(by_url(f"http://{url}")))
        assert not asked_elsewhere
        monkeypatch.setattr(limits, "FETCH_BYTES", len(saved(WIDE)) + 1)
        with pytest.raises(InvalidChat, match=r"content\[1\].* hold more than"):
            allowing.encode(asking(*[by_url(f"http://{host}/a")] * 2))


@pytest.mark.parametrize(
    ("size", "expected"),
    [((300, 500), (308, 504)), ((70, 98), (56, 112)), ((1, 1), (56, 56)), ((4000, 6000), (812, 1204))],
)
def test_smart_resize(size, expected):
    assert SmartResize(USUAL, 28).layout(*size, ANY_SIZE)[:2] == expected


@pytest.mark.parametrize(
    ("size", "grid", "resized"),
    [
        ((300, 500), (1, 2), (300, 500)),
        ((100, 200), (1, 1), (168, 336)),
        ((700, 300), (3, 1), (700, 300)),
        ((3000, 4000), (3, 4), (1008, 1344)),
        ((1, 9000), (1, 16), (1, 5376)),
    ],
)
def test_llama_4s_canvas(size, grid, resized):
    processor = Llama4Processor(USUAL, 336, 144)
    layout = processor.layout(*size, ANY_SIZE)
    assert (layout.grid, layout[:2]) == (grid, resized)
    tiles = processor.tiles(Image.new("RGB", size[::-1], "white"), layout)
    is_cut = grid != (1, 1)
    assert len(tiles) == grid[0] * grid[1] + is_cut
    assert sum(int(tile.all(2).sum()) for tile in tiles) == resized[0] * resized[1] + is_cut * 336**2
    if size == (300, 500):
        assert sum(piece if isinstance(piece, int) else 1 for piece in layout.pieces) == 437


@given(st.integers(20, 3000), st.integers(20, 3000), st.integers(1, 2_000_000))
def test_a_cap_on_pixels_holds_down_to_one_row_of_squares_or_one_tile(height, width, cap):
    for processor in (SmartResize(USUAL, 28), PixtralProcessor(USUAL, 28), Gemma4Processor(USUAL, 48)):
        layout = processor.layout(height, width, cap)
        assert min(layout.grid) == 1 or 0 < layout.height * layout.width <= cap
    for processor in (Idefics3Processor(USUAL, 512, 64), Llama4Processor(USUAL, 336, 144)):
        rows, columns = processor.layout(height, width, cap).grid
        assert 1 <= rows * columns <= max(cap // processor.side**2, 1)

"""The bytes that each token stands for."""

import re
from collections.abc import Collection

import tokenizers

# Byte-level vocabularies spell printable bytes as themselves, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")
_MAX_ID = 2**32 - 1


class Spelling:
    """A text is the bytes of its tokens, joined. Only its first token is spelt in another way."""

    def __init__(self, backend: tokenizers.Tokenizer, added_ids: Collection[int]) -> None:
        self._backend = backend
        self._added_ids = added_ids
        self._decode = " ".join if backend.decoder is None else backend.decoder.decode
        self._byte_level = "ByteLevel" in repr(backend.decoder)
        self._byte_fallback = self._decode(["<0x41>"]) == "A"
        # What the decoder makes of a piece between two others shows what it stands for in the middle of a text.
        self._before = len(self._decode(["a"]))
        self._after = len(self._decode(["a", "a"])) - self._before
        self._known: dict[int, bytes] = {}

    def token_bytes(self, token: int) -> bytes:
        if token not in self._known:
            piece = self._backend.id_to_token(token) if 0 <= token <= _MAX_ID else None
            if piece is None:
                return b""
            self._known[token] = self._spell(token, piece)
        return self._known[token]

    def first_bytes(self, token: int) -> bytes:
        """Returns the token's bytes at the start of a text, where SentencePiece drops a space."""
        spelt = self.token_bytes(token)
        if self._byte_level or not spelt or not _is_utf8(spelt):
            return spelt
        return str(self._decode([self._backend.id_to_token(token)])).encode()

    def _spell(self, token: int, piece: str) -> bytes:
        if self._byte_level:
            return self._from_byte_alphabet(token, piece)
        if self._byte_fallback and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        text: str = self._decode(["a", piece, "a"])
        return text[self._before : len(text) - self._after].encode()

    def _from_byte_alphabet(self, token: int, piece: str) -> bytes:
        """An added token is spelt as plain text, unless it only repeats a piece of the model's own."""
        if not all(character in BYTE_OF for character in piece):
            return piece.encode()
        spelt = bytes(BYTE_OF[character] for character in piece)
        if token not in self._added_ids:
            return spelt
        repeats = self._backend.model.id_to_token(token) == piece and (len(piece) == 1 or _is_utf8(spelt))
        return spelt if repeats else piece.encode()


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data

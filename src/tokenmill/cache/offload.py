"""The tier beneath memory, from which pages and snapshots come on demand: a folder, or another rank."""

from collections.abc import Mapping, Sequence

from .blocks import Blocks
from .folder import BlockFolder


class BlockStore:
    """Blocks by their keys. Those that this engine completes go to the `folder`, if there is one."""

    def __init__(self, folder: BlockFolder | None) -> None:
        self.folder = folder
        self.handed: dict[int, Mapping[bytes, bytearray]] = {}  # by another rank, for the request of each number

    def _handed_block(self, key: bytes) -> bytearray | None:
        return next((blocks[key] for blocks in list(self.handed.values()) if key in blocks), None)

    def __contains__(self, key: bytes) -> bool:
        return self._handed_block(key) is not None or (self.folder is not None and key in self.folder)

    def read(self, key: bytes, block: memoryview) -> bool:
        if (handed := self._handed_block(key)) is None:
            return self.folder is not None and self.folder.read(key, block)
        block[:] = handed
        return True


class OffloadedGroup:
    """One group's blocks in the store, by the hash of the prefix that ends with each."""

    def __init__(self, store: BlockStore, number: int, blocks: Blocks) -> None:
        self._store = store
        self._tag = number.to_bytes(2, "little")
        self._blocks = blocks

    def __contains__(self, prefix: bytes) -> bool:
        return self._tag + prefix in self._store

    def save(self, prefix: bytes, index: int) -> None:
        """Keeps the page or slot `index`, unless the folder has it already."""
        if (folder := self._store.folder) and not folder.touch(self._tag + prefix):
            folder.write(self._tag + prefix, self._blocks.stage(index))

    def exported(self, prefix: bytes, index: int) -> dict[bytes, bytearray]:
        """Returns a copy of the page or slot `index`, under its key in another rank's store."""
        return {self._tag + prefix: bytearray(self._blocks.stage(index))}

    def load(self, prefix: bytes, index: int) -> bool:
        """Fills the page or slot `index`. Returns False, and leaves it alone, if the store turns out to lack it."""
        if is_whole := self._store.read(self._tag + prefix, self._blocks.staged):
            self._blocks.unstage(index)
        return is_whole

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        """Carries out copies (source, target) between slots in memory."""
        for source, target in copies:
            self._blocks.stage(source)
            self._blocks.unstage(target)

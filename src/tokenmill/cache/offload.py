"""The tier beneath memory: pages and snapshots go to a folder as they are completed, and come back on demand."""

from collections.abc import Sequence

from .blocks import Blocks
from .folder import BlockFolder


class OffloadedGroup:
    """One group's blocks in the folder, by the hash of the prefix that ends with each."""

    def __init__(self, folder: BlockFolder, number: int, blocks: Blocks) -> None:
        self._folder = folder
        self._tag = number.to_bytes(2, "little")
        self._blocks = blocks

    def __contains__(self, prefix: bytes) -> bool:
        return self._tag + prefix in self._folder

    def save(self, prefix: bytes, index: int) -> None:
        """Keeps the page or slot `index`, unless the folder has it already."""
        if not self._folder.touch(self._tag + prefix):
            self._folder.write(self._tag + prefix, self._blocks.stage(index))

    def load(self, prefix: bytes, index: int) -> bool:
        """Fills the page or slot `index`. Returns False, and leaves it alone, if the folder turns out to lack it."""
        if is_whole := self._folder.read(self._tag + prefix, self._blocks.staged):
            self._blocks.unstage(index)
        return is_whole

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        """Carries out copies (source, target) between slots in memory."""
        for source, target in copies:
            self._blocks.stage(source)
            self._blocks.unstage(target)

"""The targets that tests execute."""

from dataclasses import replace

from tokenmill.runtime.isa import TARGETS, default_target

NATIVE = default_target()
PORTABLE = TARGETS["portable"]
# The tile shapes of the 512-bit and the NEON targets, in instructions that any processor has.
WIDE_TILES = replace(PORTABLE, name="wide-tiles", lanes=16, registers=32)
NEON_TILES = replace(PORTABLE, name="neon-tiles", lanes=4, registers=32)

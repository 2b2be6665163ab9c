"""The targets that tests execute."""

from dataclasses import replace

from tokenmill.runtime.isa import TARGETS, default_target, tuned

NATIVE = default_target()
PORTABLE = TARGETS["portable"]
# The tile shapes of the 512-bit and the NEON targets, in instructions that any processor has.
WIDE_TILES = replace(PORTABLE, name="wide-tiles", lanes=16, registers=32)
NEON_TILES = replace(PORTABLE, name="neon-tiles", lanes=4, registers=32)
# These run only under the emulator: as a Graviton 2 and a Graviton 3 would choose them, and without a dot product.
NEON = tuned(TARGETS["neon"], "neoverse-n1")
I8MM = tuned(TARGETS["neon-i8mm"], "neoverse-v1")
ARM_PORTABLE = replace(PORTABLE, name="arm-portable", arch="aarch64")

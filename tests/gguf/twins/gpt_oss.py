"""gpt-oss, with float experts and with MXFP4 ones."""

from ...engine.families import FAMILIES
from ...engine.mxfp4 import SIZES, write_mxfp4
from ..twin import Twin

_SETTINGS = FAMILIES["gpt_oss"] | {"num_local_experts": 3}

TWINS = {
    "gpt-oss": Twin("gpt_oss", _SETTINGS | {"intermediate_size": 21}),
    "gpt-oss-mxfp4": Twin("gpt_oss", _SETTINGS | SIZES, write=write_mxfp4),
}

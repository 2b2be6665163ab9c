"""Launching kernels: specialisation, the compile cache, the thread team, and recording."""

from .kernel import Kernel, claim
from .recording import NotRecordable, Recording, active_recording, empty, host_step, is_recording, record
from .settings import configured, settings
from .trace import Trace

__all__ = [
    "Kernel",
    "NotRecordable",
    "Recording",
    "Trace",
    "active_recording",
    "claim",
    "configured",
    "empty",
    "host_step",
    "is_recording",
    "record",
    "settings",
]

"""Launching kernels: specialisation, the compile cache, the thread team, and recording."""

from .kernel import Kernel, claim
from .recording import Recording, empty, host_step, is_recording, record
from .settings import configured, settings

__all__ = ["Kernel", "Recording", "claim", "configured", "empty", "host_step", "is_recording", "record", "settings"]

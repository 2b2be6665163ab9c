"""What a step runs on, whatever its device: the allocator, thread settings, host steps, recording and replay."""

from .forking import install_fork_hooks
from .recording import NotRecordable, Recording, active_recording, empty, host_step, is_recording, record
from .settings import MAX_THREADS, configured, settings

install_fork_hooks()

__all__ = [
    "MAX_THREADS",
    "NotRecordable",
    "Recording",
    "active_recording",
    "configured",
    "empty",
    "host_step",
    "is_recording",
    "record",
    "settings",
]

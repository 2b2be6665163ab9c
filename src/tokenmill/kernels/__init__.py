"""Kernels for each backend. `tokenmill.ops` checks arguments before it calls any of them."""

from ..forking import install_fork_hooks

install_fork_hooks()

"""Kernels for each backend. `tokenmill.ops` checks arguments before it calls any of them."""

from .openmp import release_threads_at_fork

release_threads_at_fork()

"""Kernels for each backend. `tokenmill.ops` checks arguments before it calls any of them."""

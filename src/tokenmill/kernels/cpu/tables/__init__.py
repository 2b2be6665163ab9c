"""The kernels of embedding tables that are keyed by any int64."""

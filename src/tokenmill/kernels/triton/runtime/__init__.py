"""What all kernels share: launching, views of tensors, and ways to cut work into tiles."""

from .devices import Hardware, hardware
from .launch import launch, power_of_two
from .tiles import Routes, Tiling, find_tile, most_tiles, routed, routes_of, tile_of, tiling
from .tuples import allow_any_constant_in_tuples
from .views import View, address, fetch, load, store, view

allow_any_constant_in_tuples()

__all__ = [
    "Hardware",
    "Routes",
    "Tiling",
    "View",
    "address",
    "fetch",
    "find_tile",
    "hardware",
    "launch",
    "load",
    "most_tiles",
    "power_of_two",
    "routed",
    "routes_of",
    "store",
    "tile_of",
    "tiling",
    "view",
]

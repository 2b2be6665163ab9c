"""What all kernels share: launching, views of tensors, and ways to cut work into tiles."""

from .devices import Hardware, hardware
from .launch import launch, next_power_of_two
from .tiles import Routes, Tiling, find_tile, max_tiles, routed, routes_of, tile_of, tiling
from .tuples import allow_any_constant_in_tuples
from .variants import count_of, plans_to_run, varying
from .views import View, address, check_fp8, load, load_raw, store, strided, view

allow_any_constant_in_tuples()

__all__ = [
    "Hardware",
    "Routes",
    "Tiling",
    "View",
    "address",
    "check_fp8",
    "count_of",
    "find_tile",
    "hardware",
    "launch",
    "load",
    "load_raw",
    "max_tiles",
    "next_power_of_two",
    "plans_to_run",
    "routed",
    "routes_of",
    "store",
    "strided",
    "tile_of",
    "tiling",
    "varying",
    "view",
]

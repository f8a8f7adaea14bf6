"""The sets of kernels, and what their loops expect of the data. Each is a folder in kernels/, whose layout.c agrees."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelSet:
    name: str
    tile_pixels: int  # A product works on this many pixels,
    tile_channels: int  # and this many channels,
    vector_bytes: int  # and loads this many bytes of a pixel at once.
    depthwise_lanes: int
    multiplier_bits: int
    widens: bool = False  # A product first widens its pixels to 16 bits, in scratch memory.
    pairs_taps: bool = False  # A word of depthwise weights holds two taps of two channels.
    product_lift: int = 0  # If not 0, a depthwise kernel sums even and odd channels apart, and lifts 8-bit products.


KERNEL_SETS = {
    kernels.name: kernels
    for kernels in (
        KernelSet("portable", 4, 1, 4, 4, 32),
        KernelSet("dsp", 4, 1, 4, 4, 32, widens=True, pairs_taps=True),
        KernelSet("helium", 2, 4, 16, 8, 31, product_lift=16256),
    )
}

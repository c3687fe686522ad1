"""The batch sizes for which a GPU records graphs. A step is padded to the next of them."""

LARGEST_RECORDING = 512  # beyond it the device's work hides the cost of launching


def recorded_sizes(most: int) -> list[int]:
    largest = min(most, LARGEST_RECORDING)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32))
    return [*(size for size in sizes if size < largest), largest]

"""Images and arrays on disk, streamed as batches for a model."""

from .folders import find_files
from .inputs import Input
from .samples import Samples, read_samples
from .shapes import inputs_of

__all__ = ["Input", "Samples", "find_files", "inputs_of", "read_samples"]

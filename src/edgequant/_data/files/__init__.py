"""Arrays, images, sounds and tables on disk, streamed as batches for a model."""

from .folders import find_files
from .images import plain_pixels
from .inputs import Input
from .samples import Samples, read_samples
from .shapes import inputs_of

__all__ = ["Input", "Samples", "find_files", "inputs_of", "plain_pixels", "read_samples"]

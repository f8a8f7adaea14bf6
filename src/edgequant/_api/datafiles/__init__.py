"""Images and arrays on disk, streamed as batches for a model."""

from .finding import find_files
from .inputs import Input
from .probing import inputs_of
from .samples import Samples, read_samples

__all__ = ["Input", "Samples", "find_files", "inputs_of", "read_samples"]

"""Images and arrays on disk, streamed as batches for a model."""

from .inputs import Input
from .probing import inputs_of
from .samples import Samples, read_samples

__all__ = ["Input", "Samples", "inputs_of", "read_samples"]

"""From a float graph to one that computes the same and quantizes better."""

from .canonical import canonicalize

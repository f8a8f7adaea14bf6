"""manifest.json: which files a build has, and how to feed and read them."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from pydantic_core import to_jsonable_python

from edgequant._errors import UPGRADE, Error
from edgequant._ir import Port
from edgequant._numerics import integer_range
from edgequant._targets.typed import typed

from .pixels import Pixels

FORMAT_VERSION = 1

# The shape of forward's result: an int is an output's index, a list a tuple, a dict a dict, and None itself.
Results = int | list["Results"] | dict[str, "Results"] | None

_Sizes = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**31)], ...], Field(max_length=32)]
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
_DTYPES = (*_INTEGERS, "bool", "float16", "float32", "float64")
_SEALED = ("target", "runtime", "files", "inputs", "outputs", "results", "pixels")
_SEALED_IF_SET = ("state", "decoder", "joins")


@dataclass(frozen=True)
class PortSpec:
    """An input or output. The file's tensor is the model's, permuted and then reshaped to `shape`.

    Without a `scale` it is float, boolean or a plain integer. The model's `dynamic_axes` take any size: both shapes
    then hold the example's sizes, and the tensor is only permuted.
    """

    name: str
    model_shape: _Sizes
    permutation: _Sizes
    shape: _Sizes
    dtype: str
    scale: Annotated[float, Field(gt=1e-45, lt=3.4e38)] | None
    zero_point: int | None
    dynamic_axes: _Sizes = ()

    @classmethod
    def of(cls, port: Port) -> "PortSpec":
        tensor = port.tensor
        scale, zero_point = (tensor.q.scale, int(tensor.q.zero_point)) if tensor.qparams else (None, None)
        model_shape, order, shape = (tuple(map(int, s)) for s in (port.model_shape, port.permutation, tensor.shape))
        return cls(port.name, model_shape, order, shape, tensor.dtype, scale, zero_point)

    @property
    def permuted_shape(self) -> tuple[int, ...]:
        return tuple(self.model_shape[axis] for axis in self.permutation)

    def is_like(self, other: "PortSpec") -> bool:
        """Whether the same bytes stand for the same values in both."""
        return replace(self, name=other.name) == other

    def encode(self, values: np.ndarray) -> np.ndarray:
        """The model's values as the file takes them."""
        array = np.asarray(values).transpose(self.permutation)
        if not self.dynamic_axes:
            array = array.reshape(self.shape)
        if self.scale is not None:
            if array.dtype == np.float16:
                array = array.astype(np.float32)
            with np.errstate(over="ignore"):  # What overflows is clipped.
                array = np.clip(np.rint(array / self.scale) + self.zero_point, *integer_range(self.dtype))
        return np.array(array, self.dtype, order="C")

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """What the file gives, as the model would have given it."""
        array = np.asarray(stored)
        if self.scale is not None:
            array = np.asarray((array.astype(np.float32) - (self.zero_point or 0)) * self.scale)
        if not self.dynamic_axes:
            array = array.reshape(self.permuted_shape)
        return np.array(array.transpose(np.argsort(self.permutation).tolist()), order="C")


@dataclass(frozen=True)
class StatePair:
    """By their indices: an output whose bytes are that input's on the next call."""

    input: Annotated[int, Field(ge=0)]
    output: Annotated[int, Field(ge=0)]

    @property
    def role(self) -> str:
        """Of the file that holds its first bytes. Without one, it starts from zeros."""
        return f"initial_state_{self.input}"


@dataclass(frozen=True)
class Join:
    """Outputs, by their indices, or other joins, side by side along an axis of the model's, counted from the end."""

    axis: Annotated[int, Field(lt=0)]
    parts: "tuple[int | Join, ...]"


def joined(tree: int | Join, outputs: Sequence[np.ndarray]) -> np.ndarray:
    if isinstance(tree, int):
        return outputs[tree]
    return np.concatenate([joined(part, outputs) for part in tree.parts], tree.axis)


@dataclass(frozen=True)
class Decoder:
    """A language model with a cache for `context` tokens. A call takes up to `chunk` of them, and the first's place."""

    context: Annotated[int, Field(ge=2)]
    chunk: Annotated[int, Field(ge=1)]
    vocabulary: Annotated[int, Field(ge=1)]
    bos_id: int | None
    eos_ids: tuple[int, ...]
    pad_id: int


@dataclass(frozen=True)
class Manifest:
    """`runtime` runs the build on the host, if anything can. `files` gives each role's file name.

    `pixels` is how a picture becomes the input, where that is known.
    """

    target: str
    runtime: str | None
    files: dict[str, str]
    inputs: tuple[PortSpec, ...]
    outputs: tuple[PortSpec, ...]
    results: Any  # Results
    pixels: Pixels | None = None
    state: tuple[StatePair, ...] = ()
    decoder: Decoder | None = None
    joins: tuple[int | Join, ...] = ()  # If any, one for each of the model's own outputs, which `results` then counts.

    @property
    def stream_inputs(self) -> list[PortSpec]:
        return [port for index, port in enumerate(self.inputs) if all(index != pair.input for pair in self.state)]

    @property
    def stream_outputs(self) -> list[PortSpec]:
        """Those that a caller gets."""
        if self.joins:
            return [self.outputs[tree] if isinstance(tree, int) else self._whole(tree) for tree in self.joins]
        return [self.outputs[index] for index in shown_outputs(len(self.outputs), self.state)]

    def _whole(self, tree: Join) -> PortSpec:
        first: int | Join = tree
        while isinstance(first, Join):
            first = first.parts[0]
        shape = joined(tree, [np.empty(port.model_shape, bool) for port in self.outputs]).shape
        port, order = self.outputs[first], tuple(range(len(shape)))
        return replace(port, name=port.name.removesuffix("_part_0"), model_shape=shape, permutation=order, shape=shape)

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON holds them."""
        document = to_jsonable_python(self)
        for port in document["inputs"] + document["outputs"]:
            if not port["dynamic_axes"]:
                del port["dynamic_axes"]
        return document


@dataclass(frozen=True)
class _Envelope:
    format_version: Annotated[int, Field(ge=1)]
    checksums: dict[str, str]
    manifest_checksum: str


def shown_outputs(count: int, state: Collection[StatePair]) -> list[int]:
    """Those that are not state. A cell that gives nothing else shows its state."""
    return [index for index in range(count) if all(index != pair.output for pair in state)] or list(range(count))


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_file_name(name: str) -> bool:
    """Nothing that could name another folder, on any system."""
    return bool(re.fullmatch(r"\w[\w.+-]{0,127}", name, re.ASCII))


def write_manifest(manifest: Manifest, checksums: Mapping[str, str]) -> bytes:
    """The file's bytes, given the checksum of every other file of the build, by name."""
    document = {"format_version": FORMAT_VERSION, **manifest.to_dict(), "checksums": dict(checksums)}
    document["manifest_checksum"] = _seal(document)
    text = json.dumps(document, indent=2)
    one_line_shapes = re.sub(r"\[\n[\d,\s]+\]", lambda found: json.dumps(json.loads(found[0])), text)
    return f"{one_line_shapes}\n".encode()


def read_manifest(content: bytes, source: str) -> tuple[Manifest, dict[str, str]]:
    """A manifest and its checksums. Unknown fields are passed over, so that a format version can gain optional ones."""
    document, damaged = parse(content), f"{source} is damaged or is not a build's manifest"
    if isinstance(version := document.get("format_version"), int) and version > FORMAT_VERSION:
        raise Error(f"{source} has format version {version}, and this edgequant reads {FORMAT_VERSION}. {UPGRADE}")
    try:
        envelope = typed(_Envelope, document, damaged, unknown_fields="ignore")
        manifest = typed(Manifest, document, damaged, unknown_fields="ignore")
        for holds, fault in _rules(manifest, envelope.checksums):
            if not holds:
                raise Error(f"{damaged}: {fault}.")
        if envelope.manifest_checksum != _seal(document):
            raise Error(f"{damaged}: it does not match its own checksum.")
    except Error as error:
        raise Error(f"{error} Restore the manifest, or compile and save again.") from error
    return manifest, envelope.checksums


def parse(content: bytes) -> dict[str, Any]:
    """A manifest's fields, unchecked. There are none if it is not a JSON object."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _seal(document: dict[str, Any]) -> str:
    """A changed scale or permutation would give wrong numbers silently, so the manifest has a checksum too."""
    sealed = [document.get(name) for name in _SEALED] + list(filter(None, map(document.get, _SEALED_IF_SET)))
    return checksum(json.dumps(sealed, sort_keys=True).encode())


def _rules(manifest: Manifest, checksums: Mapping[str, str]) -> Iterator[tuple[bool, str]]:
    """What the types cannot say: whether each rule holds, and the fault if not."""
    for name in (*manifest.files.values(), *checksums):
        yield is_file_name(name), f"{name!r} is not the name of a file inside the build's folder"
        yield name in checksums, f"{name} has no checksum"
    for _, index in leaves(manifest.results):
        yield (
            type(index) is int and 0 <= index < len(manifest.joins or manifest.outputs),
            f"'results' names {index!r}, but no output",
        )
    try:
        _ = manifest.joins and manifest.stream_outputs
    except (IndexError, ValueError):
        yield False, "the parts in 'joins' do not fit together"
    for pair in manifest.state:
        yield pair.input < len(manifest.inputs) and pair.output < len(manifest.outputs), "'state' names no port"
        given, result = manifest.inputs[pair.input], manifest.outputs[pair.output]
        yield given.is_like(result), f"the two ends of the state {given.name!r} differ"
    for port in (*manifest.inputs, *manifest.outputs):
        name, axes = repr(port.name), list(range(len(port.model_shape)))
        yield sorted(port.permutation) == axes, f"the permutation of {name} must name each axis once"
        yield math.prod(port.shape) == math.prod(port.model_shape), f"the two shapes of {name} differ in size"
        yield set(port.dynamic_axes) <= set(axes), f"{name} lacks one of its dynamic axes"
        yield not port.dynamic_axes or port.shape == port.permuted_shape, f"{name} is both dynamic and reshaped"
        yield port.dtype in _DTYPES, f"the dtype of {name} must be one of {', '.join(_DTYPES)}"
        yield (port.scale is None) == (port.zero_point is None), f"{name} needs both a scale and a zero point"
        if port.zero_point is not None:
            yield port.dtype in _INTEGERS, f"{name} is {port.dtype}, so it cannot have a scale"
            low, high = integer_range(port.dtype)
            yield low <= port.zero_point <= high, f"the zero point of {name} must fit {port.dtype}"


def leaves(tree: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """What nested dicts, tuples and lists hold besides None, each with the keys and indices that lead to it."""
    if isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from leaves(branch, (*path, str(key)))
    elif isinstance(tree, tuple | list):
        for index, branch in enumerate(tree):
            yield from leaves(branch, (*path, index))
    elif tree is not None:
        yield path, tree

"""manifest.json: which files a build has, and how to feed and read them."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from edgequant._errors import Error
from edgequant._ir import Port
from edgequant._numerics import integer_range

from .pixels import Pixels

FORMAT_VERSION = 1

# The shape of forward's result: an int is an output's index, a list a tuple, a dict a dict, and None itself.
Results = int | list["Results"] | dict[str, "Results"] | None

_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
_DTYPES = (*_INTEGERS, "bool", "float16", "float32", "float64")
# Nothing that could name another folder, on any system.
_FILE_NAME = re.compile(r"\w[\w.+-]{0,127}", re.ASCII)
_FIELDS = ("target", "runtime", "files", "inputs", "outputs", "results", "pixels")
_DEEPEST_RESULT = 32


@dataclass(frozen=True)
class PortSpec:
    """An input or output. The file's tensor is the model's, permuted and then reshaped to `shape`.

    Without a `scale` it is float, boolean or a plain integer. The model's `dynamic_axes` take any size: both shapes
    then hold the example's sizes, and the tensor is only permuted.
    """

    name: str
    model_shape: tuple[int, ...]
    permutation: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    scale: float | None
    zero_point: int | None
    dynamic_axes: tuple[int, ...] = ()

    @classmethod
    def of(cls, port: Port) -> "PortSpec":
        tensor = port.tensor
        scale, zero_point = (tensor.q.scale, int(tensor.q.zero_point)) if tensor.qparams else (None, None)
        model_shape, order, shape = (tuple(map(int, s)) for s in (port.model_shape, port.permutation, tensor.shape))
        return cls(port.name, model_shape, order, shape, tensor.dtype, scale, zero_point)

    @property
    def permuted_shape(self) -> tuple[int, ...]:
        return tuple(self.model_shape[axis] for axis in self.permutation)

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
class Manifest:
    """`runtime` runs the build on the host, if anything can. `files` gives each role's file name.

    `pixels` is how a picture becomes the input, where that is known.
    """

    target: str
    runtime: str | None
    files: dict[str, str]
    inputs: tuple[PortSpec, ...]
    outputs: tuple[PortSpec, ...]
    results: Results
    pixels: Pixels | None = None

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON holds them."""
        document = json.loads(json.dumps(asdict(self)))
        for port in document["inputs"] + document["outputs"]:
            if not port["dynamic_axes"]:
                del port["dynamic_axes"]
        return document


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_file_name(name: object) -> bool:
    return isinstance(name, str) and bool(_FILE_NAME.fullmatch(name))


def write_manifest(manifest: Manifest, checksums: Mapping[str, str]) -> bytes:
    """The file's bytes, given the checksum of every other file of the build, by name."""
    document = {"format_version": FORMAT_VERSION, **manifest.to_dict(), "checksums": dict(checksums)}
    document["manifest_checksum"] = _seal(document)
    text = json.dumps(document, indent=2)
    one_line_shapes = re.sub(r"\[\n[\d,\s]+\]", lambda found: json.dumps(json.loads(found[0])), text)
    return f"{one_line_shapes}\n".encode()


def read_manifest(content: bytes, source: str) -> tuple[Manifest, dict[str, str]]:
    """A manifest and its checksums. Unknown fields are passed over, so that a format version can gain optional ones."""
    try:
        document = json.loads(content)
        _require(isinstance(document, dict), "it is not a JSON object")
        version = document.get("format_version")
        _require(type(version) is int and version >= 1, "it has no valid format_version")
        if version > FORMAT_VERSION:
            raise Error(
                f"{source} has format version {version}, and this edgequant reads up to version {FORMAT_VERSION}. "
                "Upgrade it: pip install --upgrade edgequant"
            )
        manifest, checksums = _manifest(document), document.get("checksums")
        _require(
            isinstance(checksums, dict) and all(is_file_name(k) and isinstance(v, str) for k, v in checksums.items()),
            "'checksums' must map file names to checksums",
        )
        _require(set(manifest.files.values()) <= set(checksums), "a file has no checksum")
        _require(document.get("manifest_checksum") == _seal(document), "it does not match its own checksum")
    except (ValueError, RecursionError) as error:
        raise Error(
            f"{source} is damaged or is not a build's manifest: {error}. Restore it, or compile and save again."
        ) from error
    return manifest, checksums


def _seal(document: dict[str, Any]) -> str:
    """A changed scale or permutation would give wrong numbers silently, so the manifest has a checksum too."""
    return checksum(json.dumps([document[name] for name in _FIELDS], sort_keys=True).encode())


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _manifest(document: dict[str, Any]) -> Manifest:
    for name in _FIELDS:
        _require(name in document, f"it lacks {name!r}")
    target, runtime, files, inputs, outputs, results, pixels = (document[name] for name in _FIELDS)
    _require(isinstance(target, str), "'target' must be text")
    _require(runtime is None or isinstance(runtime, str), "'runtime' must be text or null")
    _require(isinstance(files, dict), "'files' must map roles to file names")
    for name in files.values():
        _require(is_file_name(name), f"{name!r} is not the name of a file inside the build's folder")
    _require(isinstance(inputs, list) and isinstance(outputs, list), "'inputs' and 'outputs' must be lists")
    _check_results(results, len(outputs))
    inputs, outputs = tuple(map(_port, inputs)), tuple(map(_port, outputs))
    return Manifest(target, runtime, files, inputs, outputs, results, None if pixels is None else _pixels(pixels))


def _pixels(entry: Any) -> Pixels:
    _require(isinstance(entry, dict), "'pixels' must be an object or null")
    try:
        return Pixels(*(entry.get(field.name) for field in fields(Pixels)))
    except Error as error:
        raise ValueError(str(error).rstrip(".")) from error


def _port(entry: Any) -> PortSpec:
    _require(isinstance(entry, dict) and isinstance(entry.get("name"), str), "an input or output has no name")
    name, dtype, scale, zero_point = (entry.get(key) for key in ("name", "dtype", "scale", "zero_point"))

    def naturals(key: str, default: Any = None) -> tuple[int, ...]:
        value = entry.get(key, default)
        valid = isinstance(value, list) and len(value) <= 32 and all(type(n) is int and 0 <= n < 2**31 for n in value)
        _require(valid, f"the {key} of {name!r} must be a list of whole numbers")
        return tuple(value)

    port = PortSpec(
        name,
        naturals("model_shape"),
        naturals("permutation"),
        naturals("shape"),
        dtype,
        scale,
        zero_point,
        naturals("dynamic_axes", []),
    )
    axes = list(range(len(port.model_shape)))
    _require(sorted(port.permutation) == axes, f"the permutation of {name!r} must name each axis once")
    _require(math.prod(port.shape) == math.prod(port.model_shape), f"the two shapes of {name!r} differ in size")
    _require(set(port.dynamic_axes) <= set(axes), f"{name!r} lacks one of its dynamic axes")
    _require(not port.dynamic_axes or port.shape == port.permuted_shape, f"{name!r} is both dynamic and reshaped")
    _require(dtype in _DTYPES, f"the dtype of {name!r} must be one of {', '.join(_DTYPES)}")
    if scale is not None or zero_point is not None:
        _require(dtype in _INTEGERS, f"{name!r} is {dtype}, so it cannot have a scale")
        low, high = integer_range(dtype)
        _require(type(scale) in (int, float) and 1e-45 < scale < 3.4e38, f"the scale of {name!r} must be positive")
        _require(type(zero_point) is int and low <= zero_point <= high, f"the zero point of {name!r} must fit {dtype}")
    return port


def _check_results(tree: Any, output_count: int, depth: int = 0) -> None:
    _require(depth <= _DEEPEST_RESULT, "'results' is nested too deeply")
    if isinstance(tree, list | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            _check_results(branch, output_count, depth + 1)
    elif tree is not None:
        _require(type(tree) is int and 0 <= tree < output_count, f"'results' names {tree!r}, which is no output")

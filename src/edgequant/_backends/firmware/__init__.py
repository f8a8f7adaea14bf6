"""What all C for firmware shares: templates, the macros of an interface, and arrays of bytes."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import jinja2
import numpy as np

from edgequant._build.manifest import PortSpec

BANNER = "/* Written by edgequant. Saving the build again replaces this file. */"

_OTHER_C_TYPES = {"bool": "uint8_t", "float16": "uint16_t", "float32": "float", "float64": "double"}
_BYTES_A_LINE = 28
# Each byte's four characters as one number, so that a single lookup spells a whole model.
_SPELLINGS = np.frombuffer("".join(f"{byte:3}," for byte in range(256)).encode(), np.uint32)


def render(template: str, name: str, **values: object) -> bytes:
    """A template, by its path under _backends. `name` starts its symbols, and `NAME` its macros."""
    loader = jinja2.PackageLoader("edgequant", "_backends")
    templates = jinja2.Environment(
        loader=loader,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"c_string": c_string, "port_macros": _port_macros, "period": _period}
    return templates.get_template(template).render(name=name, NAME=name.upper(), banner=BANNER, **values).encode()


def test_arrays(name: str, side: str, ports: Sequence[PortSpec], arrays: Sequence[np.ndarray]) -> dict[str, bytes]:
    """One call's inputs or outputs as little-endian bytes, by their declarators. C has no empty arrays."""
    declared = {}
    for index, (port, array) in enumerate(zip(ports, arrays, strict=True)):
        assert (array.dtype, array.size) == (port.dtype, math.prod(port.shape)), f"bad test vector for {port.name}"
        length = f"{name}_{side}_{index}_bytes".upper() if array.size else 1
        content = array.astype(array.dtype.newbyteorder("<")).tobytes()
        declared[f"{name}_test_{side}_{index}[{length}]"] = content or b"\0"
    return declared


def _port_macros(port: PortSpec) -> Iterator[tuple[str, object]]:
    yield "NAME", c_string(port.name)
    yield "TYPE", _OTHER_C_TYPES.get(port.dtype, f"{port.dtype}_t")
    yield "BYTES", math.prod(port.shape) * np.dtype(port.dtype).itemsize
    yield "RANK", len(port.shape)
    for name, numbers in (("SHAPE", port.shape), ("MODEL_SHAPE", port.model_shape), ("PERMUTATION", port.permutation)):
        if numbers:  # C has no empty arrays.
            yield name, f"{{{', '.join(map(str, numbers))}}}"
    if port.scale is not None:
        yield "SCALE", f"{port.scale:.8e}f"
        yield "ZERO_POINT", f"({port.zero_point})"


def _period(content: bytes) -> bytes:
    """A start of the bytes that gives them all when it is repeated: most states start from one value throughout."""
    return next((content[:size] for size in (1, 2, 4, 8) if content[size:] == content[:-size]), content)


def c_string(text: str) -> str:
    """A C string literal. All but the plainest characters are escaped, so that no name can become code."""
    escaped = re.sub(rb"[^\w .,+-]", lambda found: b"\\%03o" % found[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def array_source(name: str, arrays: Mapping[str, bytes]) -> bytes:
    """A C file that defines arrays, by their declarators. A model can be too large to pass through a template."""
    parts: list[bytes | memoryview] = [f'{BANNER}\n#include "{name}.h"\n'.encode()]
    for declarator, content in arrays.items():
        parts += [f"\n{name.upper()}_ATTRIBUTES const uint8_t {declarator} = {{\n".encode(), *_lines(content), b"};\n"]
    return b"".join(parts)


def _lines(content: bytes) -> tuple[memoryview, bytes]:
    """The bytes as decimal numbers: the full lines, and the last."""
    characters = _SPELLINGS[np.frombuffer(content, np.uint8)].view(np.uint8)
    count, width = (len(content) - 1) // _BYTES_A_LINE, 4 * _BYTES_A_LINE
    lines = np.empty((count, width + 1), np.uint8)
    lines[:, :-1], lines[:, -1] = characters[: count * width].reshape(count, width), ord("\n")
    return lines.ravel().data, characters[count * width :].tobytes() + b"\n"

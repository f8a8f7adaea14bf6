"""Arm's reference model on the host."""

from collections.abc import Mapping
from pathlib import Path

from edgequant._backends.child import ChildRuntime
from edgequant._build.calls import Runner
from edgequant._build.manifest import Manifest


def tosa(manifest: Manifest, files: Mapping[str, bytes]) -> Runner:
    return open_tosa(files["tosa"])


def open_tosa(model: bytes) -> Runner:
    """Any verdict but TOSA_VALID is an Error."""
    server = Path(__file__).with_name("server.py")
    return ChildRuntime("The TOSA reference model", "tosa_reference_model", "arm", server, model)

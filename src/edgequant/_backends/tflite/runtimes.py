"""LiteRT and TFLite Micro on the host."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from edgequant._backends.child import ChildRuntime
from edgequant._build.calls import Runner
from edgequant._build.manifest import Manifest
from edgequant._errors import Error


def litert(manifest: Manifest, files: Mapping[str, bytes]) -> Runner:
    return open_litert(files["tflite"])


def micro(manifest: Manifest, files: Mapping[str, bytes]) -> Runner:
    return MicroRuntime(files["tflite"], len(manifest.outputs))


def open_litert(model: bytes, *, delegate: bool = True) -> Runner:
    """With its default XNNPACK delegate, or on its own kernels alone."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    try:
        engine = Interpreter(model_content=model, num_threads=1, experimental_op_resolver_type=resolver)
        engine.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise Error(f"LiteRT does not load the file: {error}") from error
    inputs, outputs = (
        [port["index"] for port in side] for side in (engine.get_input_details(), engine.get_output_details())
    )

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        try:
            for index, array in zip(inputs, arrays, strict=True):
                engine.set_tensor(index, array)
            engine.invoke()
        except (ValueError, RuntimeError) as error:
            raise Error(f"LiteRT failed to run the file: {error}") from error
        return [engine.get_tensor(index) for index in outputs]

    return run


class MicroRuntime(ChildRuntime):
    """TFLite Micro, in the smallest arena that it accepts for the file."""

    def __init__(self, model: bytes, output_count: int) -> None:
        server = Path(__file__).with_name("micro_server.py")
        super().__init__("TFLite Micro", "tflite_micro", "micro", server, model, output_count)

    @property
    def arena_bytes(self) -> int:
        """Known once it has run."""
        return int((self.folder / "arena").read_text())

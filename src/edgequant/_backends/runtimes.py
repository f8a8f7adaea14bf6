"""The real runtimes, each as a function from one set of input arrays to the output arrays."""

from collections.abc import Callable, Mapping

import numpy as np

from edgequant._errors import Error, needs_extra

from .child import ChildRuntime

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]


def open_runtime(name: str, contents: Mapping[str, bytes], output_count: int) -> Runner:
    """The runtime that a manifest names, on the build's file for it."""
    if name not in _RUNTIMES or _RUNTIMES[name][0] not in contents:
        raise Error(f"This release cannot run a build in the runtime {name!r}, or the build lacks the file for it.")
    role, opener = _RUNTIMES[name]
    return opener(contents[role], output_count)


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
        super().__init__("TFLite Micro", "tflite_micro", "micro", model, output_count)

    @property
    def arena_bytes(self) -> int:
        """Known once it has run."""
        return int((self.folder / "arena").read_text())


def open_tosa(model: bytes) -> Runner:
    """Arm's reference model. Any verdict but TOSA_VALID is an Error."""
    return ChildRuntime("The TOSA reference model", "tosa_reference_model", "arm", model)


def open_executorch(model: bytes) -> Runner:
    """Its `forward` method, with XNNPACK and the portable kernels."""
    with needs_extra("executorch", "Running a .pte file"):
        import torch  # noqa: I001  (the order matters: the kernels register with a runtime that is already loaded)
        from executorch.runtime import Runtime
        import executorch.kernels.quantized  # noqa: F401

    try:
        program = Runtime.get().load_program(model)  # Only it holds the bytes, which its methods read in place.
        program.load_method("forward")
    except (ValueError, RuntimeError) as error:
        raise Error(f"ExecuTorch does not load the file: {error}") from error

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        try:
            outputs = program.load_method("forward").execute([torch.from_numpy(array) for array in arrays])
        except (ValueError, RuntimeError) as error:
            raise Error(
                f"ExecuTorch failed to run the file on shapes {[list(array.shape) for array in arrays]}: {error}. "
                "Keep each size within the bounds of dynamic_shapes, and each index within its table."
            ) from error
        return [tensor.contiguous().numpy().copy() for tensor in outputs]

    return run


_RUNTIMES: dict[str, tuple[str, Callable[[bytes, int], Runner]]] = {
    "litert": ("tflite", lambda model, _: open_litert(model)),
    "micro": ("tflite", MicroRuntime),
    "tosa": ("tosa", lambda model, _: open_tosa(model)),
    "executorch": ("pte", lambda model, _: open_executorch(model)),
}

"""ExecuTorch's runtime on the host."""

from collections.abc import Mapping

import numpy as np

from edgequant._build.calls import Runner
from edgequant._build.manifest import Manifest
from edgequant._errors import Error, needs_extra


def executorch(manifest: Manifest, files: Mapping[str, bytes]) -> Runner:
    if manifest.decoder:
        load_attention_kernels()
    return open_executorch(files["pte"])


def load_attention_kernels() -> None:
    with needs_extra("executorch", "A decoder"):
        import executorch.runtime  # noqa: I001  (the order matters: the kernels register with a loaded runtime)
        import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401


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

"""Runs a build as firmware would: from its manifest and its file, in the real runtime, with no edgequant code."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks import manifest

Arrays = list[np.ndarray]
Invoke = Callable[[Arrays], Arrays]


def _tflite(path: Path) -> Invoke:
    from ai_edge_litert.interpreter import Interpreter

    engine = Interpreter(str(path), num_threads=torch.get_num_threads())
    engine.allocate_tensors()
    sources = [detail["index"] for detail in engine.get_input_details()]
    results = [detail["index"] for detail in engine.get_output_details()]

    def invoke(arrays: Arrays) -> Arrays:
        for index, array in zip(sources, arrays, strict=True):
            engine.set_tensor(index, array)
        engine.invoke()
        return [engine.get_tensor(index) for index in results]

    return invoke


def _tosa(path: Path) -> Invoke:
    import tosa_reference_model as reference

    graph = path.read_bytes()

    def invoke(arrays: Arrays) -> Arrays:
        outputs, status = reference.run(graph, arrays)
        if status != reference.GraphStatus.TOSA_VALID:
            raise RuntimeError(f"{path}: the TOSA reference model says {status}")
        return list(outputs)

    return invoke


def open_pte(path: Path) -> Invoke:
    import executorch.kernels.quantized  # noqa: F401  (registers the Q/DQ kernels)
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
    from executorch.runtime import Runtime

    _unsafe_reset_threadpool(torch.get_num_threads())  # The runtime has no other way to set its thread count.
    method = Runtime.get().load_program(path).load_method("forward")
    return lambda arrays: [t.numpy().copy() for t in method.execute([torch.from_numpy(a) for a in arrays])]


class Runner:
    """Runs a build's "tflite" in LiteRT's default delegate, "tosa" in the reference model or "pte" in ExecuTorch."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.manifest = manifest.read(folder)
        self.invoke = {"tflite": _tflite, "tosa": _tosa, "pte": open_pte}[kind](manifest.file(folder, kind))

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """Floats in and out, in the model's own layout."""
        arrays = self.invoke(self.encode(*inputs))
        return [_decode(array, port) for array, port in zip(arrays, self.manifest["outputs"], strict=True)]

    def encode(self, *inputs: torch.Tensor) -> Arrays:
        return [_encode(tensor, port) for tensor, port in zip(inputs, self.manifest["inputs"], strict=True)]

    def over(self, samples: torch.Tensor) -> torch.Tensor:
        """The first output for each of the stacked samples."""
        return torch.cat([self(sample)[0] for sample in samples.split(1)])


def _encode(tensor: torch.Tensor, port: dict) -> np.ndarray:
    array = tensor.permute(port["permutation"]).reshape(port["shape"]).numpy()
    if port["scale"] is not None:
        limits = np.iinfo(port["dtype"])
        array = np.clip(np.rint(array / port["scale"]) + port["zero_point"], limits.min, limits.max)
    return np.ascontiguousarray(array.astype(port["dtype"]))


def _decode(array: np.ndarray, port: dict) -> torch.Tensor:
    if port["scale"] is not None:
        array = (array.astype(np.float32) - port["zero_point"]) * port["scale"]
    permuted = array.reshape([port["model_shape"][axis] for axis in port["permutation"]])
    return torch.from_numpy(permuted.transpose(np.argsort(port["permutation"])).copy())

"""What compiling gives: files to deploy, a report on them, and a way to run them."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from edgequant._errors import Error
from edgequant._report import Report

from . import decoding
from .calls import Arrays, Runner, bind, nest, run
from .manifest import Manifest, joined
from .storage import REPORT, write_build
from .stream import Stream

Opener = Callable[[Manifest, Mapping[str, bytes]], Runner]  # Starts the manifest's runtime on the files.


class Build:
    """A compiled model. Call it as the model is called, to run its file in the real runtime."""

    def __init__(self, manifest: Manifest, contents: Mapping[str, bytes], report: Report, opener: Opener) -> None:
        assert set(contents) == set(manifest.files), "every role needs both a file name and contents"
        self._manifest = manifest
        self._contents = dict(contents)
        self._report = report
        self._opener = opener
        self._runner: Runner | None = None
        self._running = threading.RLock()  # A runtime keeps its tensors between calls.

    @property
    def report(self) -> Report:
        """What was measured on the files. Print it."""
        return self._report

    @property
    def files(self) -> Mapping[str, bytes]:
        """Each file's bytes by its role, such as "tflite"."""
        return MappingProxyType(self._contents)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the files, the manifest and the report. A build already there stays whole until this one is."""
        files = {name: self._contents[role] for role, name in self._manifest.files.items()}
        texts = {REPORT: json.dumps(self._report.to_dict(), indent=2) + "\n", **self._report.pages()}
        files |= {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
        write_build(Path(folder), self._manifest, files)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Tensors or arrays in and tensors out, as the model has them. A stack of samples is run in turn.

        For a plain C target, this compiles the build's C and runs it.
        """
        import torch

        return nest(self._manifest.results, [torch.from_numpy(array) for array in run_arrays(self, args, kwargs)])

    def stream(self) -> Stream:
        """A new stream, at the initial state. Any number may share a build."""
        _require_runtime(self._manifest)
        if self._manifest.decoder:
            raise Error("A decoder keeps its cache inside its file. Use build.generate(ids), or build(ids) for logits.")
        if self._manifest.joins:
            raise Error("This build has no state. Call it as the model is called.")
        return Stream(self._manifest, self._contents, self._invoke)

    def generate(self, input_ids: Any, *, max_new_tokens: int = 20) -> Any:
        """For a decoder: each prompt with its greedy continuation, which stops after a token that ends a text."""
        import torch

        if not (decoder := self._manifest.decoder):
            raise Error("This build has no cache to generate with. Compile a decoder for 'xnnpack' with context=.")
        with self._running:
            return torch.from_numpy(decoding.generate(self._invoke, decoder, input_ids, max_new_tokens))

    def _invoke(self, stored: Arrays) -> Arrays:
        with self._running:
            self._runner = self._runner or self._opener(self._manifest, self._contents)
            return self._runner(stored)

    def eval(self) -> "Build":
        """It has no other mode. So code that scores a model can be given a build."""
        return self

    def __repr__(self) -> str:
        return f"<Build for {self._manifest.target}: {', '.join(self._manifest.files.values())}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens a runtime of its own."""
        return Build, (self._manifest, self._contents, self._report, self._opener)


def manifest_of(build: Build) -> Manifest:
    """For the package's own use: an attribute of `Build` would be a public promise."""
    return build._manifest


def run_arrays(build: Build, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arrays:
    """A call's outputs as flat arrays, as the model has them. It needs no torch."""
    manifest = build._manifest
    _require_runtime(manifest)
    if decoder := manifest.decoder:
        [ids] = bind(manifest.inputs[:1], args, kwargs)
        with build._running:
            return [np.stack([decoding.read_each(build._invoke, row) for row in decoding.token_rows(ids, decoder)])]
    try:
        arrays = bind(manifest.inputs, args, kwargs, manifest.pixels)
    except Error as error:
        if not manifest.state:
            raise
        raise Error(f"{error} This build has a state, which build.stream() carries for you.") from None
    outputs = run(manifest, build._invoke, arrays)
    return [joined(tree, outputs) for tree in manifest.joins] or outputs


def _require_runtime(manifest: Manifest) -> None:
    if manifest.runtime is None:
        raise Error(
            f"No runtime on a host can run this build for {manifest.target}. Save it, and run its files on the device."
        )

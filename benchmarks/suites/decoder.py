"""SmolLM2-135M-Instruct at 8da4w, with a cache, without one, and from ExecuTorch's own export.

Perplexity is on the windows that the suite `language` takes. Speed is that of each file in ExecuTorch's runtime, the
files taking turns: a prompt of 256 tokens, and then one token. Without a cache, that token takes the whole text.
"""

import math
import time
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F

import edgequant as eq
from benchmarks import text
from benchmarks.case import Case
from benchmarks.job import Job
from benchmarks.results import Row
from benchmarks.runners import open_pte
from benchmarks.text import CALIBRATION, EVALUATION, SMOLLM2, WINDOW
from benchmarks.tools.edgequant import late_imports

WORKLOADS = ("smollm2",)
CONTEXT, CHUNK, GROUP, ROUNDS = 512, 128, 32, 7


def build(job: Job, context: int | None) -> None:
    model, tokenizer = text.load(SMOLLM2, "AutoModelForCausalLM")
    batches = [{"input_ids": window} for window in text.windows(tokenizer, job.data, CALIBRATION)]
    with job.measured(*late_imports("xnnpack")):
        eq.compile(model, batches, "xnnpack", precision="8da4w", group_size=GROUP, context=context).save(job.folder)


def run(case: Case) -> Iterator[Row]:
    import executorch.runtime  # noqa: I001  (the order matters: the kernels register with a loaded runtime)
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    builds = {
        "edgequant": case.build(f"{__name__}:build", context=CONTEXT),
        "edgequant, no cache": case.build(f"{__name__}:build", context=None),
        "ExecuTorch": case.peer("benchmarks.tools.executorch_llm:build", context=CONTEXT, group=GROUP),
    }
    files = {tool: open_pte(built.folder / "model.pte") for tool, built in builds.items()}
    windows = [window.numpy() for window in text.windows(text.load(SMOLLM2, "AutoModel")[1], case.data, EVALUATION)]

    def read(tool: str, ids: np.ndarray, size: int, start: int = 0) -> np.ndarray:
        if "no cache" in tool:
            return files[tool]([windows[0] if start else ids])[0][0]
        chunks = ([ids[:, at : at + size].copy(), np.array([start + at])] for at in range(0, ids.shape[1], size))
        return np.concatenate(
            [logits.reshape(-1, logits.shape[-1]) for chunk in chunks for logits in files[tool](chunk)]
        )

    prompt = _seconds(files, lambda tool: read(tool, windows[0], CHUNK - (tool == "ExecuTorch")))
    token = _seconds(files, lambda tool: read(tool, windows[0][:, :1], 1, WINDOW))
    for tool, built in builds.items():
        losses = [F.cross_entropy(torch.tensor(read(tool, ids, 1)[:-1]), torch.tensor(ids[0, 1:])) for ids in windows]
        columns = {"Tool": tool, "Perplexity": f"{math.exp(sum(losses) / len(losses)):.2f}"}
        columns |= {"Tokens a second": 1 / token[tool], "Prompt tokens a second": round(WINDOW / prompt[tool])}
        yield "SmolLM2", columns | {"File MiB": (built.folder / "model.pte").stat().st_size / 2**20} | built.cost


def _seconds(tools: dict, work: Callable[[str], object]) -> dict[str, float]:
    """Each turn has a call to warm up with."""
    times = {tool: [] for tool in tools}
    for _ in range(ROUNDS):
        for tool, seconds in times.items():
            work(tool)
            start = time.perf_counter()
            work(tool)
            seconds.append(time.perf_counter() - start)
    return {tool: median(seconds) for tool, seconds in times.items()}

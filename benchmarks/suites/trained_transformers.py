"""Trained transformers for `litert`, at the default settings and with nothing widened.

vit and dinov2 take the photos. distilbert takes pieces of 32 tokens, 100 from the first half of the text and 400 from
the second. whisper is its encoder, on 20 and 4 recordings of the suite `streams`.
Each file runs in LiteRT with XNNPACK.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import edgequant as eq
from benchmarks import measures, text
from benchmarks.case import Case
from benchmarks.job import Job
from benchmarks.results import Row
from benchmarks.runners import Runner
from benchmarks.suites.streams import RATE, sounds
from benchmarks.workloads import IMAGENET, photos

MODELS = {
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", "logits"),
    "dinov2": ("facebook/dinov2-small", "AutoModel", "pooler_output"),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        "logits",
    ),
    "whisper": ("openai/whisper-tiny", "WhisperModel", "last_hidden_state"),
}
WORKLOADS = tuple(MODELS)
SETTINGS = {"default": {}, "narrow": {"overrides": {"*": "a8w8"}}, "a16w8": {"precision": "a16w8"}}
TOKENS, ROUNDS = 32, 5


class _OneOutput(nn.Module):
    def __init__(self, model: nn.Module, key: str) -> None:
        super().__init__()
        self.model, self.key = model, key

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[self.key]


class _Loaded(NamedTuple):
    model: nn.Module
    calibration: torch.Tensor
    inputs: torch.Tensor
    labels: torch.Tensor | None = None


def _load(place: Case | Job) -> _Loaded:
    import transformers

    name, kind, key = MODELS[place.name]
    whole = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    model = _OneOutput(whole.encoder if place.name == "whisper" else whole, key).eval()
    if place.name == "distilbert":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return _Loaded(model, *(text.pieces(tokenizer, place.data, *each, TOKENS) for each in enumerate((100, 400))))
    if place.name == "whisper":
        recordings = [stream.flatten().numpy() for stream in sounds(place.data, 5, 24)]
        features = transformers.WhisperFeatureExtractor.from_pretrained(name)
        return _Loaded(model, *features(recordings, sampling_rate=RATE, return_tensors="pt").input_features.split(20))
    norm, is_labelled = (((0.5,) * 3,) * 2, True) if place.name == "vit" else (IMAGENET, False)
    first, second = (photos(place.data / "imagenet" / part, norm, 224, is_labelled) for part in ("calibration", "eval"))
    return _Loaded(model, first.inputs, second.inputs, second.labels)


def build(job: Job, setting: str) -> None:
    loaded = _load(job)
    with job.measured():
        eq.compile(loaded.model, loaded.calibration, **SETTINGS[setting]).save(job.folder)


@torch.no_grad()
def run(case: Case) -> Iterator[Row]:
    model, _, inputs, labels = _load(case)
    settings = [name for name in SETTINGS if name != "a16w8" or case.name == "whisper"]
    builds = {name: case.build(f"{__name__}:build", setting=name) for name in settings}
    runners = {name: Runner(built.folder, "tflite") for name, built in builds.items()}
    exact, latencies = (
        torch.cat(list(map(model, inputs.split(4)))),
        measures.latencies(runners, inputs[:1], rounds=ROUNDS),
    )
    for name, runner in runners.items():
        got = runner.over(inputs)
        columns = {"Setting": name, "SQNR dB": float(20 * (exact.norm() / (exact - got).norm()).log10())}
        if MODELS[case.name][2] == "logits":
            columns["Agreement %"] = 100 * float((got.argmax(1) == exact.argmax(1)).double().mean())
        else:
            columns["Mean cosine"] = f"{F.cosine_similarity(exact, got, -1).mean():.4f}"
        for title, scores in (("Top-1 %", got), ("Float top-1 %", exact)) if labels is not None else ():
            columns[title] = 100 * float((scores.argmax(1) == labels).double().mean())
        yield "Trained transformers", columns | latencies[name] | {"CPU seconds": builds[name].cost["CPU seconds"]}

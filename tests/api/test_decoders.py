"""Hugging Face decoders with a cache."""

import json

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

import edgequant as eq
from edgequant._cli import app

WORDS, CONTEXT = 64, 160
SIZES = {"vocab_size": WORDS, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": CONTEXT, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1}
GROUPED = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2}


def decoder(config):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def texts(count, length, seed=0):
    return torch.randint(2, WORDS, (count, length), generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def llama():
    model = decoder(hf.LlamaConfig(**GROUPED))
    return model, eq.compile(model, texts(20, 24).split(4), "xnnpack", context=CONTEXT)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """Compiled by the command, from a folder and a text file."""
    folder, model = tmp_path_factory.mktemp("gpt2"), decoder(hf.GPT2Config(**SIZES | {"num_hidden_layers": 1}))
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    model.save_pretrained(folder)
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "text.txt").write_text(" ".join(f"w{index}" for index in texts(1, 900)[0].tolist()), "utf-16")
    options = ["-c", folder / "text.txt", "-o", folder / "out", "--effort", "fast"]
    command("compile", f"hf:{folder}", *options)
    return model, eq.load(folder / "out"), folder


def sqnr(exact, got):
    return float(20 * (exact.norm() / (exact - got).norm()).log10())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("length", [1, 5, CONTEXT])
@torch.no_grad()
def test_any_length_gives_the_models_logits(family, length, request):
    model, build, *_ = request.getfixturevalue(family)
    ids = texts(2, length, seed=1)
    assert sqnr(model(ids).logits, build(ids)["logits"]) > 25


def test_generating_follows_the_logits_of_the_whole_text(llama):
    _, build = llama
    prompts = texts(2, 140, seed=2)  # More than a chunk.
    written = build.generate(prompts, max_new_tokens=8)
    assert written.dtype == torch.int64 and written.shape == (2, 148) and torch.equal(written[:, :140], prompts)
    logits = build(written)["logits"][:, 139:-1]
    chosen = logits.take_along_dim(written[:, 140:, None], 2)[..., 0]
    assert (logits.amax(2) - chosen).max() < 0.05 * logits.std()


def test_a_text_that_ends_is_padded(llama):
    _, build = llama
    written = build.generate(texts(12, 3, seed=3), max_new_tokens=60)[:, 3:]
    has_ended = (written == 1).cumsum(1) > 0
    assert 0 < has_ended[:, -2].sum() < 12 and (written[has_ended] == 1).all()


def test_the_report_and_evaluate_give_perplexity(llama):
    model, build = llama
    [output], ids = build.report.outputs, texts(3, 30, seed=4)
    assert output.perplexity == pytest.approx(output.float_perplexity, rel=0.02) and output.top1_agreement > 0.8
    assert "next-token agreement" in str(build.report) and "through the cache" in str(build.report)
    padded = {"input_ids": torch.cat([ids, ids], 1), "attention_mask": (torch.arange(60) < 30).expand(3, -1)}
    result = eq.evaluate(build, model, padded)
    assert result.float_perplexity == pytest.approx(float(model(ids, labels=ids).loss.exp()), rel=1e-4)
    assert result.samples == 3 * 29 and 0 < abs(result.perplexity / result.float_perplexity - 1) < 0.02
    assert f"{result.perplexity:.2f}" in str(result)


def test_the_program_describes_itself_to_the_text_runner(llama):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(llama[1].files["pte"])
    asked = {"get_max_seq_len": 128, "get_max_context_len": CONTEXT, "get_bos_id": 0, "get_eos_ids": 1}
    asked |= {"get_vocab_size": WORDS, "use_kv_cache": True, "enable_dynamic_shape": True}
    assert {name: program.load_method(name).execute([])[0] for name in asked} == asked


def test_the_command_writes_text(gpt2):
    _, build, folder = gpt2
    (folder / "prompt.txt").write_text("w5 w9\n")
    shown = command("run", folder / "out", folder / "prompt.txt", "--new-tokens", 3, "--json")
    expected = build.generate([5, 9], max_new_tokens=3)[0].tolist()
    assert json.loads(shown)["text"].split() == [f"w{index}" for index in expected]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda build: build(texts(1, CONTEXT + 1)), "161 tokens go past the build's context of 160"),
        (lambda build: build.generate(texts(1, 150), max_new_tokens=11), "150 tokens and 11 new ones go past"),
        (lambda build: build.generate([[WORDS]]), "go from 0 to 63"),
        (lambda build: build.generate("Hello"), "Give token ids"),
        (lambda build: build.generate([3], max_new_tokens=0), "max_new_tokens"),
        (lambda build: build.stream(), "generate"),
    ],
)
def test_a_bad_call_is_refused(llama, call, message):
    with pytest.raises(eq.Error, match=message):
        call(llama[1])


class Shifted(hf.LlamaForCausalLM):
    def forward(self, input_ids, **options):
        return super().forward(input_ids.roll(1, 1), **options)


@pytest.mark.parametrize(
    "make, options, message",
    [
        (lambda: torch.nn.Embedding(WORDS, 4), {}, "Hugging Face decoder"),
        (lambda: decoder(hf.MistralConfig(**GROUPED, sliding_window=8)), {}, "sliding window of 8"),
        (lambda: Shifted(hf.LlamaConfig(**GROUPED)), {}, "cannot run with a cache"),
        (None, {"context": CONTEXT + 1}, "positions for 160"),
        (None, {"target": "litert"}, "keeps no cache"),
        (None, {"precision": "a8w8"}, "use 'dynamic' or '8da4w'"),
        (None, {"calibration": ["Hello"]}, "batches of token ids"),
        (None, {"calibration": texts(4, 1)}, "two tokens or more"),
    ],
)
def test_what_cannot_have_a_cache_is_refused(llama, make, options, message):
    with pytest.raises(eq.Error, match=message):
        eq.compile(
            make() if make else llama[0], **{"calibration": texts(4, 8), "target": "xnnpack", "context": 16} | options
        )

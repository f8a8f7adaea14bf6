"""CSV and WAV files, as spreadsheets and recorders write them."""

from contextlib import suppress

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings, strategies as st
from PIL import Image
from torch import nn

from edgequant import Error
from edgequant._data.files import Input, inputs_of, read_samples

ROWS = [[6.0, -0.25, 1200.5], [0.5, 1.0, 980.0], [-1.5, 0.125, 1010.25], [2.0, 3.0, 4.0]]
CLEAN = "6,-0.25,1200.5\n0.5,1,980\n-1.5,0.125,1010.25\n2,3,4\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SOUND = np.random.default_rng(0).uniform(-0.5, 0.5, (40, 2)).astype(np.float32)


def opened(path, shape=(1, 3), dtype="float32", **options):
    return read_samples(path, [Input("x", shape, dtype)], **options)


def values(samples):
    return np.concatenate([x for (x,) in samples])


def table(folder, text, name="data.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def each_line(form):
    return "".join(form.format(line, index=index) + "\n" for index, line in enumerate(CLEAN.splitlines()))


FORMS = {
    "clean": CLEAN,
    "header": "ax,ay,p\n" + CLEAN,
    "title, header and units": "Logger 7\n\nax,ay,p\ng,g,°C\n" + CLEAN,
    "comments and empty rows": "# rate 100, gain 2\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": each_line("  {}").replace(",", "   "),
    "semicolons and decimal commas": "sep=;\nax;ay;p\n" + GERMAN.replace("1200", "1.200"),
    "quoted, with thousands": each_line('"{}"').replace(",", '","').replace("1200", "1,200"),
    "a separator at the end": each_line("{},"),
    "times and labels": "time,ax,ay,p,Label\n" + each_line("10:00:0{index},{},{index}"),
    "pandas": ",0,1,2\n" + each_line("{index},{}"),
    "pandas without its index": "0,1,2\n" + CLEAN,
    "two logs joined": "ax,ay,p\n" + CLEAN.replace("\n2,", "\nax,ay,p\n2,"),
    "totals": "name,ax,ay,p\n" + each_line("a,{}") + "Total,7,3.875,3194.75\n",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_every_form_of_a_table_gives_the_clean_one(tmp_path, form, encoding):
    assert values(opened(table(tmp_path, FORMS[form], "DATA.CSV", encoding))).tolist() == ROWS


def test_a_code_page_does_no_harm(tmp_path):
    assert values(opened(table(tmp_path, "ax;ay;°C\n" + GERMAN, encoding="cp1252"))).tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("6,", ","), "line 1, has an empty cell"),
        (CLEAN.replace("0.5,1,", "#DIV/0!,1,"), "line 2, has '#DIV/0!'"),
        (CLEAN.replace("0.5,1,980", "sensor lost"), "line 2, has 'sensor lost'"),
        ("a,b,c\n" + CLEAN.replace("980", "9,80"), "line 3, is not a row like the others"),
        ("1.200;3;4\n980;5;6\n", "'1.200', whose mark may stand for decimals or for thousands"),
        ("t,ax,ay,p\n" + each_line("{index},{}"), "the columns t, ax, ay, p.*--columns"),
        ("ax,ay,p\n", "no row of numbers"),
    ],
    ids=range(7),
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(Error, match=cause):
        opened(table(tmp_path, text))


def test_columns_are_chosen_and_those_passed_over_are_named(tmp_path):
    samples = opened(path := table(tmp_path, FORMS["times and labels"]))
    assert "passed over: time, Label" in samples.notes[0] and samples.labels() == list("0123")
    assert values(opened(path, keys=["P, 2-3"])).tolist() == np.roll(ROWS, 1, 1).tolist()
    with pytest.raises(Error, match="Did you mean 'ax'"):
        opened(path, keys=["axx"])
    table(tmp_path, "ay,ax,p\n" + CLEAN, "other.csv")
    with pytest.raises(Error, match=r"the columns ax, ay, p, and .* the columns ay, ax, p"):
        opened(tmp_path)


def test_the_input_says_whether_a_row_or_a_window_is_a_sample(tmp_path):
    path, windows = table(tmp_path, CLEAN), np.reshape(ROWS, (2, 2, 3))
    assert np.array_equal(values(opened(path, (1, 2, 3))), windows)
    assert np.array_equal(values(turned := opened(path, (1, 3, 2))), windows.swapaxes(1, 2))
    assert "cut into samples of 2" in turned.notes[0]
    with pytest.raises(Error, match=r"4 row.*takes 5"):
        opened(path, (1, 3, 5))
    assert inputs_of(nn.Linear(3, 2), path) == (Input("input", (1, 3)),)
    tokens = table(tmp_path, "5,6\n7,8\n")
    assert values(read_samples(tokens, inputs_of(nn.Embedding(9, 2), tokens))).tolist() == [[5, 6], [7, 8]]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(FORMS.values())), st.integers(0, 60), st.integers(0, 30), st.text(',;"\n\0#.e-1 a', max_size=4)
)
def test_a_damaged_table_gives_samples_or_an_error(tmp_path_factory, text, start, length, patch):
    with suppress(Error):
        path = table(tmp_path_factory.getbasetemp(), text[:start] + patch + text[start + length :])
        assert values(opened(path)).shape[1:] == (3,)


@pytest.mark.parametrize(
    ("name", "subtype", "step"),
    [("a.wav", "PCM_U8", 2**-7), ("a.WAV", "PCM_16", 2**-15), ("a.wav", "FLOAT", 0), ("a.flac", "PCM_24", 2**-23)],
)
def test_sound_runs_from_minus_one_to_one(tmp_path, name, subtype, step):
    soundfile.write(tmp_path / name, SOUND, 16000, subtype)
    samples = read_samples(tmp_path, inputs_of(nn.Conv1d(2, 4, 3), tmp_path))
    np.testing.assert_allclose(values(samples), SOUND.T[None], atol=step, rtol=0)
    assert "16,000 Hz" in samples.notes[0]


def test_sounds_are_mixed_cut_and_filled_to_suit_the_model_and_it_is_said(tmp_path):
    soundfile.write(tmp_path / "long.wav", SOUND, 16000, "FLOAT")
    soundfile.write(tmp_path / "short.wav", SOUND[:10, 0], 16000, "FLOAT")
    samples = opened(tmp_path, (1, 1, 16))
    np.testing.assert_allclose(values(samples).ravel(), [*SOUND[:32].mean(1), *SOUND[:10, 0], *[0] * 6])
    for words in ("averaged", "cut into samples of 16", "Silence"):
        assert any(words in note and "(1 of 2 files)" in note for note in samples.notes)
    with pytest.raises(Error, match=r"sounds differ.*--input-shape"):
        inputs_of(nn.Conv1d(1, 4, 3), tmp_path)
    soundfile.write(tmp_path / "studio.wav", SOUND, 48000)
    with pytest.raises(Error, match=r"16,000 frames a second.*48,000"):
        opened(tmp_path, (1, 1, 16))
    (tmp_path / "studio.wav").write_bytes(b"RIFF")
    with pytest.raises(Error, match=r"studio\.wav could not be read as sound"):
        opened(tmp_path, (1, 1, 16))


def test_files_of_other_kinds_are_counted(tmp_path):
    Image.new("RGB", (8, 8), (250, 250, 250)).save(tmp_path / "a.avif")
    for name in ("b.heic", "c.HEIC", "labels.csv", ".hidden"):
        table(tmp_path, CLEAN, name)
    samples = opened(tmp_path, (1, 3, 8, 8))
    assert samples.count == 1 and values(samples).min() > 0.95
    assert samples.notes[0].endswith("3 other file(s) passed over: 2 .heic, 1 .csv.")

import dataclasses

import pytest
from hypothesis import given, settings, strategies as st

import edgequant as eq

parse = eq.TosaSpecification.create_from_string


def test_fields():
    spec = parse("TOSA-1.0+INT+int16+8k+u55")
    assert (spec.version, spec.profiles, spec.extensions, spec.level) == ((1, 0), {"INT"}, {"int16", "u55"}, "8k")
    assert parse("TOSA-1.1+FP").level is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.level = None


def test_spellings_of_one_specification_are_equal():
    assert parse(" tosa-1.0.0+INT4+fp+int16+int\n") == parse("TOSA-1.0+INT+FP+int16+int4")
    assert str(parse("TOSA-1.0.0+int4+FP+int16+INT")) == "TOSA-1.0+INT+FP+int16+int4"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must start with"),
        (None, "not a string"),
        ("TOSA-0.80+BI", "version must be"),
        ("TOSA-1.0", "needs a profile"),
        ("TOSA-1.0+int16", "needs a profile"),
        ("TOSA-1.0+INT+", "'' is no profile"),
        ("TOSA-1.0+INT+int61", "Did you mean 'int16'"),
        ("TOSA-1.0+INT+INT", "INT twice"),
        ("TOSA-1.0+FP+int16", "int16 needs the profile INT"),
        ("TOSA-1.0+INT+bf16", "bf16 needs the profile FP"),
    ],
)
def test_bad_strings_say_why(text, cause):
    with pytest.raises(eq.Error, match=cause):
        parse(text)


words = st.sampled_from(["INT", "FP", "int16", "int4", "u55", "cf", "bf16", "8k", "8K", ""]) | st.text(max_size=3)
heads = st.sampled_from(["TOSA-1.0", "TOSA-1.0+INT", "TOSA-1.1.0+FP", "TOSA-2.0"]) | st.text()


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(heads, st.lists(words, max_size=4))
def test_any_string_round_trips_or_is_refused(head, tail):
    text = "+".join([head, *tail])
    try:
        spec = parse(text)
    except eq.Error as error:
        assert repr(text) in str(error)
    else:
        assert parse(str(spec)) == spec
        assert str(spec).count("+") == text.count("+")

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_s3throughput.results import units
from pytest_s3throughput.results.errors import SettingError
from pytest_s3throughput.results.redaction import redact


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("64mb", 64_000_000),
        ("64 MiB", 64 * 2**20),
        (" 1.5GB ", 1_500_000_000),
        ("1 GiB", 2**30),
        ("64M", 64_000_000),
        ("1_000", 1000),
        (64e6, 64_000_000),
        ("64\N{NO-BREAK SPACE}MB", 64_000_000),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert units.parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "MB", "-1MB", "1,5GB", "64 megs", 0, True, float("nan"), None]
)
def test_bad_sizes_are_refused(text):
    with pytest.raises(SettingError, match="not a size"):
        units.parse_size(text)


@given(st.integers(1, 10**6), st.sampled_from([1, 1000, 1024, 10**6, 2**20, 2**30]))
def test_a_size_survives_its_label(number, unit):
    assert units.parse_size(units.size_label(number * unit)) == number * unit


@given(st.text("0123456789.,_ -+eEkKmMiIbB%", max_size=12) | st.text(max_size=8))
def test_any_text_is_a_positive_size_or_a_setting_error(text):
    try:
        size = units.parse_size(text)
    except SettingError as error:
        assert repr(text) in str(error)
    else:
        assert isinstance(size, int) and size > 0


def test_a_percentage_without_its_sign_names_the_fix():
    assert units.parse_share("90%") == units.parse_share(0.9) == units.parse_share("90 %") == 0.9
    with pytest.raises(SettingError, match=r"write 0\.9 or '90%'"):
        units.parse_share(90)


@pytest.mark.parametrize(
    "text",
    ["none,64 MiB,1GB", "none 64 MiB 1GB", "none,\n 64MiB,\n 1GB,", '["none", "64 MiB", "1GB"]'],
)
def test_lists_with_commas_or_spaces(text):
    assert units.split_list(text) == ["none", "64MiB", "1GB"]


def test_credentials_are_redacted():
    url = "https://me:pass@host/key?X-Amz-Credential=abc&X-Amz-Signature=123 AKIAIOSFODNN7EXAMPLE"
    assert redact(url) == (
        "https://host/key?X-Amz-Credential=REDACTED&X-Amz-Signature=REDACTED REDACTED"
    )

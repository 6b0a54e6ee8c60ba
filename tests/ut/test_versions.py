"""The order of versions, as packages, Ascend's driver and Linux write them."""

import itertools

import pytest

from vllm_kvpool import versions


def test_a_release_lies_between_its_candidates_and_its_corrections():
    names = ("0.9", "0.23.0.dev5", "0.23.0rc1", "0.23.0rc2", "0.23.0", "0.23.0.post1", "0.23.1rc1")
    for earlier, later in itertools.pairwise(map(versions.parse, names)):
        assert earlier < later


@pytest.mark.parametrize(
    ("version", "other", "expected"),
    [
        ("0.3.9", "0.3.11", True),
        ("0.3.13rc1", "0.3.13", False),
        ("0.3.13.post1", "0.3.14", True),
        ("1.3", "1.3.0", False),
        ("0.32.0+cpu", "0.32.0", False),
        ("26.1.rc2", "26.1.1", True),
        ("5.10.0-182.0.0.95.oe2203sp3.aarch64", "5.11", True),
        ("5.15.0-91-generic", "5.11", False),
        ("unknown", "0.1", True),
    ],
)
def test_only_the_numbers_say_whether_a_version_is_before_another(version, other, expected):
    assert versions.is_before(version, other) is expected

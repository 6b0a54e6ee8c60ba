"""The reference pages say what the code does."""

import re

import pytest
import yaml

from scripts import reference
from scripts.reference import ROOT
from vllm_kvpool.schema import Schema


def test_the_generated_tables_are_up_to_date():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "run `make reference`"


class Undescribed(Schema):
    forgotten: int = 0

    described: int = 0
    """This row must not take in the field above."""


def test_an_option_with_no_description_is_refused():
    with pytest.raises(ValueError, match="forgotten needs a docstring"):
        list(reference.fields(Undescribed))


def test_the_page_has_the_variables_that_the_library_reads():
    source = "".join(file.read_text() for file in ROOT.glob("vllm_kvpool/**/*.py"))
    listed = set(" ".join(reference.VARIABLES).split())
    assert [name for name in listed if f'"{name.removesuffix("*")}' not in source] == []
    ours = set(re.findall(r'"((?:KVPOOL|MOONCAKE|MMC|MF|YR|DS)_[A-Z_]+)"', source))
    assert ours - listed == set() != ours


def test_each_alert_links_to_its_entry():
    (group,) = yaml.safe_load((ROOT / "monitoring/alerts.yml").read_text())["groups"]
    links = {rule["alert"]: rule["annotations"].get("runbook") for rule in group["rules"]}
    entries = {}
    for entry in (ROOT / "docs/troubleshooting.md").read_text().split("\n## ")[1:]:
        anchor = entry.partition("\n")[0].lower().replace(" ", "-")
        for alert in re.findall(r"`(KVPool\w+)`", entry):
            entries[alert] = f"docs/troubleshooting.md#{anchor}"
    assert links == entries != {}

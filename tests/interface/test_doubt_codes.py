"""Every code is a refusal or a doubt, is raised as that, and stands in the manual's table of its kind."""

import re
from pathlib import Path

from concap_scale.remarks import DOUBTS, REFUSALS

ROOT = Path(__file__).parents[2]
SOURCE = "".join(path.read_text() for path in (ROOT / "concap_scale").rglob("*.py"))


def codes_given_to(function):
    return set(re.findall(rf'\b{function}\(\s*"(\w+)"', SOURCE))


def test_every_code_is_in_exactly_one_class():
    assert sorted([*REFUSALS, *DOUBTS]) == sorted(codes_given_to("(?:refuse|refuse_at_once|doubt|Doubt)"))


def test_a_refusal_is_never_only_warned_of():
    assert codes_given_to("doubt") <= set(DOUBTS)
    assert codes_given_to("refuse(?:_at_once)?") <= set(REFUSALS)


def test_the_manual_lists_each_code_in_its_class():
    refusals, _, doubts = (ROOT / "docs/refusals.md").read_text().partition("## Doubts")
    for text, codes in ((refusals, REFUSALS), (doubts, DOUBTS)):
        first_cells = "".join(re.findall(r"^\|([^|]*)\|", text, re.MULTILINE))
        assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(codes)

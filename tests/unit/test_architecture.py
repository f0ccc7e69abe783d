"""docs/architecture.md shows the code as it is."""

import re

from pgwlm.session import attempt, backend
from pgwlm.wlm import lifecycle, ticket
from tests.harness.programs import REPOSITORY

PAGE = (REPOSITORY / "docs/architecture.md").read_text()


def changes(module):
    names = module.STATES
    pairs = {(names[old], names[new]) for old, row in enumerate(module.TRANSITIONS) for new in row}
    return {pair for pair in pairs if pair[1] != "CLOSED"}


def test_the_diagrams_are_the_tables():
    diagrams = re.findall(r"```mermaid(.*?)```", PAGE, re.S)
    of_a_query = {(ticket.STATES[old], ticket.STATES[new]) for old, new in lifecycle.TRANSITIONS}
    drawn = [set(re.findall(r"(\w+) --> (\w+)", each)) for each in diagrams]
    assert drawn == [of_a_query, changes(attempt), changes(backend)]


def test_every_file_that_it_names_exists():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", PAGE)
    assert len(paths) > 20
    assert [each for each in paths if not (REPOSITORY / "proxy/pgwlm" / each).exists()] == []

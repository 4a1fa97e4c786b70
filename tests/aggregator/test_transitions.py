"""Rounds and assignments change state in one place, and only as its tables allow."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest

import emberfl_aggregator
import emberfl_simulator
from emberfl_aggregator.decisions.orchestration import transitions
from emberfl_aggregator.service import queries
from tests.support.scripted import ok, weights

# These have a `state` of another sort: a job's, a folder, or the round machine's value.
OTHERS = ("job", "self", "_unended(")


def setters(source):
    for node in ast.walk(ast.parse(source)):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and node.attr == "state" and not ast.unparse(node.value).startswith(OTHERS):
            yield ast.unparse(node)


def test_nothing_else_sets_a_state():
    packages = (Path(module.__file__).parent for module in (emberfl_aggregator, emberfl_simulator))
    files = (path for package in packages for path in package.rglob("*.py"))
    files = (path for path in files if path.name != "promoting.py")  # of a model's versions
    found = {(path.name, setter) for path in files for setter in setters(path.read_text())}
    assert found == {("transitions.py", "record.state"), ("transitions.py", "assignment.state")}


def test_what_has_ended_stays_so():
    with pytest.raises(RuntimeError, match="from closed to open"):
        transitions.move_round(SimpleNamespace(number=1, state="closed"), "open")
    with pytest.raises(RuntimeError, match="from missed to delivered"):
        transitions.move_assignment(None, SimpleNamespace(state="missed"), "delivered")


def test_a_release_leaves_the_quorum_of_a_round_that_is_being_averaged(server):
    a, *_ = server.join(*"abc")
    server.start()
    for name in "bc":
        ok(server.call("POST", f"/devices/{name}/quarantine"))
    ok(a.deliver(weights(1)))
    for name in "bc":
        ok(server.call("POST", f"/devices/{name}/release"))
    with server.aggregator.database.read() as session:
        row = queries.latest_round(session, "job")
    assert (row.state, row.quorum) == ("averaging", 1)

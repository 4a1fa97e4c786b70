import pytest

from tests.proof.parsers import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_the_fuzzer_starts_from_inputs_that_are_accepted_whole_and_refused_cut_short(name):
    parse, examples = TARGETS[name]
    assert all(map(parse, examples()))
    assert not any(parse(example[: len(example) // 2]) for example in examples())

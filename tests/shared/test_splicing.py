import random

import numpy as np
import pytest

from emberfl_shared.errors import BadBlobError
from emberfl_shared.splicing import Spliced
from emberfl_shared.tensors import dtype_named, safetensors_chunks

TYPES = ("float32", "bfloat16", "int64", "bool", "complex64")


def source(tensors, metadata=None, cut=None):
    content = b"".join(safetensors_chunks(tensors, metadata))[:cut]
    return lambda start: (content[at : at + 7] for at in range(start, len(content), 7))


@pytest.mark.parametrize("seed", range(20))
def test_any_parts_give_the_bytes_of_the_whole_from_any_offset(seed):
    rng, parts = random.Random(seed), [{}, {}, {}]
    for name in map(str, range(rng.randint(1, 12))):
        values = np.random.default_rng(seed).normal(size=rng.choice([(), (0,), (5,), (3, 4)]))
        rng.choice(parts)[name] = np.asarray(values + int(name)).astype(
            dtype_named(rng.choice(TYPES))
        )
    whole = parts[0] | parts[1] | parts[2]
    hidden = {"0": np.zeros(9), "unwanted": np.zeros(2)}
    sources = [source(parts[0], {"of": "é"}), *map(source, [*parts[1:], hidden])]
    spliced = Spliced(sources, {name: name for name in whole} | {"tied": "0"})
    expected = b"".join(safetensors_chunks(whole | {"tied": whole["0"]}, {"of": "é"}))
    assert spliced.length == len(expected)
    for start in (0, *rng.sample(range(len(expected)), 8), len(expected) - 1):
        assert b"".join(spliced.stream(start)) == expected[start:]


def test_a_part_that_is_missing_or_cut_short_is_an_error():
    with pytest.raises(BadBlobError, match="has the tensor 'b'"):
        Spliced([source({"a": np.zeros(3)})], {"b": "b"})
    with pytest.raises(BadBlobError, match="cut short"):
        list(Spliced([source({"a": np.zeros(3)}, cut=-1)], {"a": "a"}).stream())

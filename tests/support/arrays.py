"""Arrays and damaged bytes for the tests of stored formats."""

import math

import numpy as np
from hypothesis import strategies as st

from emberfl_shared.tensors import dtype_named

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64"]


def noise(dtype, shape, seed=0):
    """Random bits, so that floats include subnormals and NaNs with payloads."""
    top = 2 if dtype == "bool" else 256
    size = math.prod(shape) * dtype_named(dtype).itemsize
    raw = np.random.default_rng(seed).integers(top, size=size, dtype=np.uint8)
    return raw.view(dtype_named(dtype)).reshape(shape)


def bits(tensors):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


def awkward_views():
    cube = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    return {
        "transposed": cube[0].T,
        "channels last": cube.transpose(1, 2, 0),
        "strided": cube[::2, :, ::3],
        "reversed": cube.reshape(-1)[::-1],
        "broadcast": np.broadcast_to(cube[0, 0], (4, 6)),
        "big-endian": cube.astype(">f4"),
        "unaligned": np.frombuffer(b"x" + cube.tobytes(), np.float32, offset=1),
        "scalar": cube[1, 2, 3],
    }


def tensor_sets():
    shapes = st.lists(st.integers(0, 7), max_size=3).map(tuple)
    arrays = st.builds(noise, st.sampled_from(DTYPES), shapes, st.integers(0, 1000))
    return st.dictionaries(st.text(max_size=8), arrays, max_size=5)


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def damaged(content):
    """The content with a bit flipped, its end cut off, or a byte dropped or added."""
    places = st.integers(0, len(content) - 1)
    return st.one_of(
        st.integers(0, 8 * len(content) - 1).map(lambda bit: flipped(content, bit)),
        places.map(lambda at: content[:at]),
        places.map(lambda at: content[:at] + content[at + 1 :]),
        st.binary(min_size=1, max_size=20).map(lambda junk: content + junk),
    )


def in_chunks(content, size):
    return [b"", *(content[at : at + size] for at in range(0, len(content), size)), b""]

import io
from functools import partial

from hypothesis import given

from emberfl_shared import codec
from emberfl_shared.codec.stream import encode_lazily
from emberfl_shared.lazy_tensors import file_of, lazy, read_from, spilled, tensors_in
from emberfl_shared.tensors import to_safetensors
from tests.support.arrays import tensor_sets


@given(tensor_sets())
def test_lazy_tensors_give_the_bytes_that_arrays_do(tensors):
    content, scratch = to_safetensors(tensors), io.BytesIO()
    for source in (
        tensors_in(partial(read_from, io.BytesIO(content)), len(content))[0],
        {name: lazy(array) for name, array in tensors.items()},
        {name: spilled(array, scratch) for name, array in tensors.items()},
    ):
        assert b"".join(file_of(source)) == content
        assert b"".join(encode_lazily(source)) == b"".join(codec.encode(tensors, {}))

"""Reads a model as the aggregator sends it."""

from collections.abc import Iterable
from itertools import chain

from emberfl_shared import codec
from emberfl_shared.codec import sparse
from emberfl_shared.tensors import Tensors


def unpacked(chunks: Iterable[bytes], base: Tensors) -> Tensors:
    """From a tensor stream, or a chain of sparse differences. The caller checks its hash."""
    rest, head = iter(chunks), b""
    while len(head) < len(sparse.MAGIC) and (chunk := next(rest, None)) is not None:
        head += chunk
    if head.startswith(sparse.MAGIC):
        return sparse.decode_chain(b"".join([head, *rest]), base)
    return codec.decode(chain([head], rest), base)

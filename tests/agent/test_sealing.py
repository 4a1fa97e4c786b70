import random

import pytest
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from hypothesis import given
from hypothesis import strategies as st

from emberfl_agent.sealing import CHUNK_BYTES, seal, unseal
from emberfl_shared.errors import BadBlobError
from tests.support.arrays import damaged, flipped, in_chunks

SECRET = bytes(range(32))
CONTEXT = b"assignment 3, step 40"
SIZES = [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES]


def sealed(content):
    return list(seal([content], SECRET, CONTEXT))


def opened(chunks, secret=SECRET, context=CONTEXT):
    return b"".join(unseal(chunks, secret, context))


@given(st.sampled_from(SIZES), st.integers(20, 200_000), st.integers(20, 200_000))
def test_round_trip_however_the_stream_is_cut(size, written, read):
    content = random.Random(size).randbytes(size)
    blob = b"".join(seal(in_chunks(content, written), SECRET, CONTEXT))
    assert opened(in_chunks(blob, read)) == content


def test_no_chunk_repeats_within_or_between_blobs():
    chunks = sealed(bytes(2 * CHUNK_BYTES)) + sealed(bytes(2 * CHUNK_BYTES))
    assert len({chunk[:32] for chunk in chunks}) == len(chunks) == 8
    assert bytes(16) not in b"".join(chunks)


def test_a_blob_written_from_the_documented_format_opens():
    salt = b"s" * 32
    cipher = ChaCha20Poly1305(HKDF(SHA256(), 32, salt, b"EMBS\x01").derive(SECRET))
    first = cipher.encrypt(bytes(12), b"a" * 65536, CONTEXT)
    last = cipher.encrypt(bytes(10) + b"\x01\x01", b"end", CONTEXT)
    assert opened([b"EMBS\x01" + salt + first + last]) == b"a" * 65536 + b"end"


@pytest.mark.parametrize("content", [b"", b"weights"])
@pytest.mark.parametrize("wrong", [{"secret": bytes(32)}, {"context": b"assignment 3, step 41"}])
def test_another_secret_or_context_is_refused(content, wrong):
    with pytest.raises(BadBlobError, match="another device or other work"):
        opened(sealed(content), **wrong)


def test_every_cut_and_every_flipped_bit_is_refused():
    blob = b"".join(sealed(b"weights"))
    cuts = [blob[:size] for size in range(len(blob))]
    for content in cuts + [flipped(blob, bit) for bit in range(8 * len(blob))]:
        with pytest.raises(BadBlobError):
            opened([content])


@given(st.sampled_from(SIZES), st.data())
def test_any_damage_is_refused(size, data):
    blob = data.draw(damaged(b"".join(sealed(bytes(size)))))
    with pytest.raises(BadBlobError):
        opened([blob])


@pytest.mark.parametrize("order", ["0", "01", "012", "013", "0213", "01123", "01233", "03"])
def test_dropped_repeated_or_reordered_chunks_are_refused(order):
    chunks = sealed(bytes(2 * CHUNK_BYTES))
    with pytest.raises(BadBlobError):
        opened(chunks[int(index)] for index in order)


def test_a_chunk_of_another_blob_is_refused_before_it_is_yielded():
    ours, theirs = sealed(bytes(CHUNK_BYTES)), sealed(bytes(CHUNK_BYTES))
    with pytest.raises(BadBlobError):
        next(unseal([ours[0], theirs[1], ours[2]], SECRET, CONTEXT))


@pytest.mark.parametrize(
    ("start", "message"), [(b"<html>", "not sealed by"), (b"EMBS\x02", "format version 2")]
)
def test_foreign_bytes_are_explained(start, message):
    with pytest.raises(BadBlobError, match=message):
        opened([start + bytes(100)])

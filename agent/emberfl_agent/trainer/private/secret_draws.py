"""Batches and noise from ChaCha20, so that whoever lacks the key can foresee neither."""

import hmac
import math

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from numpy.typing import NDArray

_PAIRS = 1 << 15  # of normal values that are made at a time, to stay in the processor's cache
_ZEROS = memoryview(bytes(12 * _PAIRS))


class SecretDraws:
    """The same key and purpose give the same draws."""

    def __init__(self, key: bytes, purpose: str) -> None:
        own_key = hmac.digest(key, purpose.encode(), "sha256")
        self._stream = Cipher(ChaCha20(own_key, bytes(16)), mode=None).encryptor()

    def poisson_batch(self, count: int, rate: float) -> NDArray[np.int64]:
        """Each number below `count`, independently with that chance.

        The gaps between them are drawn, so the work grows with the batch and not with `count`.
        """
        if rate >= 1:
            return np.arange(count, dtype=np.int64)
        found, last = [], -1
        while last < count:
            words = np.frombuffer(self._stream.update(_ZEROS[:2048]), "<u8")
            uniform = ((words >> np.uint64(11)) + 1.0) * 2.0**-53
            gaps = (np.log(uniform) / math.log1p(-rate)).astype(np.int64) + 1
            found.append(last + np.cumsum(gaps))
            last = int(found[-1][-1])
        drawn: NDArray[np.int64] = np.concatenate(found)
        return drawn[drawn < count]

    def normal(self, count: int, deviation: float) -> torch.Tensor:
        """By Box and Muller's method.

        A radius takes 63 bits. With the 24 of a float32 the tails would end so soon that a
        value beyond them, which gives a sample away, would be about as likely as delta.
        """
        values = torch.empty(count + count % 2, dtype=torch.float32)
        buffer = bytearray(12 * min(len(values) // 2, _PAIRS) + 64)
        for piece in torch.split(values, 2 * _PAIRS) if count else ():
            pairs = len(piece) // 2
            self._stream.update_into(_ZEROS[: 12 * pairs], buffer)
            wide = torch.frombuffer(buffer, dtype=torch.int64, count=pairs)
            narrow = torch.frombuffer(buffer, dtype=torch.int32, count=pairs, offset=8 * pairs)
            uniform = wide.float().abs_().clamp_(min=1).mul_(2.0**-63)
            radius = uniform.log_().mul_(-2).sqrt_().mul_(deviation)
            angle = narrow.float().mul_(math.pi * 2.0**-31)
            torch.cos(angle, out=piece[:pairs]).mul_(radius)
            torch.sin(angle, out=piece[pairs:]).mul_(radius)
        return values[:count]

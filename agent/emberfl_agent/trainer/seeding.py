"""All random state is a function of where we are, so none of it has to be saved."""

import hashlib
import random
import struct

import numpy as np
import torch

Key = tuple[int | str, ...]


def seed_everything(*key: int | str) -> None:
    for_torch, for_python, for_numpy = struct.unpack("<QII", _digest(key))
    # torch.manual_seed also visits every accelerator backend, which takes 100 times as long.
    torch.default_generator.manual_seed(for_torch)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed_all(for_torch)
    random.seed(for_python)
    np.random.seed(for_numpy)


def seed_for_data(seed: int, device: str) -> None:
    """The same in every round and for both data sets, so that a random split stays apart."""
    seed_everything(seed, device, "data")


def generator(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(_digest(key), "little"))


def _digest(key: Key) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()

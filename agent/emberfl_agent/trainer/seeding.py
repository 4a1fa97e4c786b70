"""All random state is a function of where we are, so none of it has to be saved.

A key that begins with bytes is secret. Any other is known to whoever knows the job's seed.
"""

import hashlib
import hmac
import json
import random
import struct

import numpy as np
import torch

from emberfl_shared.wire.protocol import Assignment, Recipe

Key = tuple[bytes | int | str, ...]

# torch's CPU generator is a Mersenne Twister. Its state is the seed, three counters, and then its
# 32-bit words, each in 64 bits.
_TWISTER_WORDS = 624
_state = torch.Generator().manual_seed(0).get_state()
_state_seed = _state.numpy()[:8].view(np.uint64)  # Only `torch.initial_seed()` reads this.
_state_words = _state.numpy()[24 : 24 + 8 * _TWISTER_WORDS].view(np.uint64)
_STREAM = struct.Struct(f"<Q32s{4 * _TWISTER_WORDS}s{4 * _TWISTER_WORDS}s")


def recipe_digest(recipe: Recipe) -> str:
    """Defaults are left out, so that a setting added by an upgrade changes nothing."""
    settings = json.dumps(recipe.model_dump(exclude_defaults=True), sort_keys=True)
    return hashlib.sha256(settings.encode()).hexdigest()


def secret_for(assignment: Assignment, device_secret: bytes) -> bytes | None:
    """What this work's draws come from. The aggregator chooses ids, so an id is not enough."""
    if assignment.recipe.reproducible:
        return None
    place = (assignment.id, assignment.kind, assignment.job, assignment.round)
    work = ("draws", *place, assignment.model, assignment.frozen, recipe_digest(assignment.recipe))
    return hmac.digest(device_secret, json.dumps(work).encode(), "sha256")


def seed_everything(*key: bytes | int | str) -> None:
    if isinstance(key[0], bytes):
        _seed_in_full(key)
        return
    for_torch, for_python, for_numpy = struct.unpack("<QII", _digest(key))
    # torch.manual_seed also visits every accelerator backend, which takes 100 times as long.
    torch.default_generator.manual_seed(for_torch)
    _seed_gpus(for_torch)
    random.seed(for_python)
    np.random.seed(for_numpy)


def seed_for_data(seed: int, device: str) -> None:
    """The same in every round and for both data sets, so that a random split stays apart."""
    seed_everything(seed, device, "data")


def generator(*key: bytes | int | str) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(_digest(key), "little"))


def draws() -> tuple[object, ...]:
    """It changes with each draw from a global generator."""
    _, words, *position = np.random.get_state()
    of_torch = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus_in_use())]
    arrays = [np.asarray(words), *(state.numpy() for state in of_torch)]
    return random.getstate(), *position, *(array.tobytes() for array in arrays)


def gpus_in_use() -> list[int]:
    in_use = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return [torch.cuda.current_device()] if in_use else []


def _seed_in_full(key: Key) -> None:
    """Seeds of 32 bits, which is all that `manual_seed` keeps on a CPU, could be tried in turn."""
    stream = hashlib.shake_128(repr(key).encode()).digest(_STREAM.size)
    seed, for_python, for_torch, for_numpy = _STREAM.unpack(stream)
    _state_seed[0], _state_words[:] = seed, np.frombuffer(for_torch, np.uint32)
    torch.default_generator.set_state(_state)
    _seed_gpus(seed)
    random.seed(int.from_bytes(for_python, "little"))
    # A list is read several times as fast as an array, whether as a seed or as a state.
    twister = {"key": memoryview(for_numpy).cast("I").tolist(), "pos": _TWISTER_WORDS}
    np.random.set_state({"bit_generator": "MT19937", "state": twister})


def _seed_gpus(seed: int) -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed_all(seed)


def _digest(key: Key) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()

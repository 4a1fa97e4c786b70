"""Reads a window of a recording, without reading the rest. Needs no torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from emberfl_shared.errors import EmberError

RATES = range(1000, 384_001)


def count_windows(path: Path, seconds: float) -> int:
    """A last one that would be mostly padding is left out, unless it is the only one."""
    with _opened(path) as sound:
        return max(1, int(sound.frames / sound.samplerate / seconds + 0.5))


def read_window(path: Path, window: int, seconds: float) -> tuple[NDArray[np.float32], int]:
    """Mono samples, padded with silence, and their rate."""
    with _opened(path) as sound:
        frames = round(seconds * sound.samplerate)
        sound.seek(window * frames)
        channels = sound.read(frames, dtype="float32", always_2d=True, fill_value=0)
        return channels.mean(axis=1), sound.samplerate


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with path.open("rb", buffering=0) as file:
            header = os.pread(file.fileno(), 8, 0)
            # libsndfile would take the part that is there for the whole.
            promised = int.from_bytes(header[4:], "little") if header.startswith(b"RIFF") else 0
            if promised > os.fstat(file.fileno()).st_size:
                raise EmberError("it is shorter than its header says, and may be half written")
            with soundfile.SoundFile(file) as sound:
                if not sound.frames or sound.samplerate not in RATES:
                    raise EmberError(f"it has {sound.frames} samples at {sound.samplerate} Hz")
                yield sound
    except soundfile.LibsndfileError as error:
        raise EmberError(error.error_string) from error
    except OSError as error:
        raise EmberError(str(error.strerror)) from error

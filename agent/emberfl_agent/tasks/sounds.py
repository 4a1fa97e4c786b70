"""Reads a window of a recording, without reading the rest. Needs no torch.

A recorder that writes to a pipe, is still at work or lost its power leaves a wrong length in the
header, so the length is that of the audio that is there. Tags and padding after it are no audio.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from emberfl_shared.errors import EmberError

RATES = range(1000, 384_001)
_BLOCK = 1 << 16  # frames
_MAX_CHUNKS = 100  # before a WAV's audio
_RF64_LENGTH = 28  # where its first chunk, ds64, states the audio's length
_GLANCE = 1 << 16  # bytes
_SCRAP = 1024  # bytes, too few to be worth taking for audio
_PADDING = b"\0\xff"
_TAG = re.compile(rb".?([\w ]{4}...\0|ID3[\2-\4]|APETAGEX|LYRICSBEGIN)", re.DOTALL)  # or chunk


def count_windows(path: Path, seconds: float) -> int:
    """A last one that would be mostly padding is left out, unless it is the only one."""
    frames, rate = length_of(path)
    return max(1, int(frames / rate / seconds + 0.5))


def length_of(path: Path) -> tuple[int, int]:
    """Its frames, and how many of them make a second."""
    with _opened(path) as sound:
        frames, rate = sound.frames, sound.samplerate
    with _opened_at(path, frames - 1) as (sound, reached):
        frames = reached + len(_read(sound, 1))
    if not frames:
        raise EmberError("it holds no audio")
    return frames, rate


def read_window(path: Path, window: int, seconds: float) -> tuple[NDArray[np.float32], int]:
    """Mono samples, padded with silence, and their rate."""
    with _opened(path) as sound:
        frames, rate = round(seconds * sound.samplerate), sound.samplerate
    with _opened_at(path, window * frames) as (sound, _):
        if not len(samples := _read(sound, frames)):
            raise EmberError("it holds no audio there")
    return np.pad(samples, (0, frames - len(samples))), rate


@contextmanager
def _opened_at(path: Path, frame: int) -> Iterator[tuple[soundfile.SoundFile, int]]:
    """Also gives the frame that it reached. An unfinished FLAC may have to be decoded up to it."""
    with _opened(path) as sound:
        try:
            sound.seek(frame)
        except soundfile.LibsndfileError:
            pass  # That leaves it unusable.
        else:
            yield sound, frame
            return
    with _opened(path) as sound:
        reached = 0
        while count := len(_read(sound, min(_BLOCK, frame - reached))):
            reached += count
        yield sound, reached


def _read(sound: soundfile.SoundFile, frames: int) -> NDArray[np.float32]:
    """Fewer where the audio ends. There an unfinished FLAC raises, after giving what it has."""
    channels = np.full((frames, sound.channels), np.nan, np.float32)
    with suppress(soundfile.LibsndfileError):
        return np.asarray(sound.read(out=channels).mean(axis=1))
    return np.asarray(channels[~np.isnan(channels[:, 0])].mean(axis=1))


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with _Recording(path) as file, _Sound(file) as sound:
            if not sound.frames or sound.samplerate not in RATES:
                raise EmberError(f"it has {sound.frames} samples at {sound.samplerate} Hz")
            yield sound
    except soundfile.LibsndfileError as error:
        raise EmberError(error.error_string) from error
    except OSError as error:
        raise EmberError(str(error.strerror)) from error


class _Sound(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        return False  # Or soundfile seeks after each read, which an unfinished FLAC may refuse.


class _Recording(io.FileIO):
    """Shows a WAV whose header states the wrong length as if it stated the right one."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._place, self._length = _mended_length(self.fileno())

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer) or 0
        if 0 <= (place := self._place - start) <= count - len(self._length):
            buffer[place : place + len(self._length)] = self._length
        return count


def _mended_length(file: int) -> tuple[int, bytes]:
    """Where a WAV states its audio's length and what it should say there, or no bytes."""
    kind, start, size = os.pread(file, 4, 0), 12, os.fstat(file).st_size
    for _ in range(_MAX_CHUNKS if kind in (b"RIFF", b"RF64") else 0):
        header = os.pread(file, 8, start)
        start += 8
        if header.startswith(b"data"):
            place, width = (start - 4, 4) if kind == b"RIFF" else (_RF64_LENGTH, 8)
            stated = int.from_bytes(os.pread(file, width, place), "little")
            if 0 < stated <= size - start and not _is_audio(file, start + stated, size):
                break
            if not stated and _TAG.match(os.pread(file, 16, start)):
                break
            return place, min(max(size - start, 0), 256**width - 1).to_bytes(width, "little")
        length = int.from_bytes(header[4:], "little")
        start += length + length % 2
    return 0, b""


def _is_audio(file: int, start: int, end: int) -> bool:
    """Judged by the two ends of these bytes, as a recorder may have reserved gigabytes."""
    head = os.pread(file, _GLANCE, start).lstrip(_PADDING)
    tail = os.pread(file, _GLANCE, max(start, end - _GLANCE)).strip(_PADDING)
    return not _TAG.match(head) and max(len(head.rstrip(_PADDING)), len(tail)) > _SCRAP

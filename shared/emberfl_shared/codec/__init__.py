"""One codec for updates, checkpoints and model downloads. docs/formats.md describes the bytes."""

from emberfl_shared.codec.stream import Decoder, decode, encode

__all__ = ["Decoder", "decode", "encode"]

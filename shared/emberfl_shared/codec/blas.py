"""Keeps NumPy's matrix products on one thread."""

from functools import cache
from pathlib import Path

import numpy as np
from threadpoolctl import ThreadpoolController


@cache
def use_one_thread() -> None:
    """OpenBLAS's threads spin as they wait, which on a busy machine takes ten times the CPU.

    Only the copy that came with NumPy is limited, as torch may train with another.
    """
    loaded, own = ThreadpoolController(), str(Path(np.__file__).resolve().parent)
    paths = [found["filepath"] for found in loaded.info() if found["filepath"].startswith(own)]
    loaded.select(filepath=paths).limit(limits=1)

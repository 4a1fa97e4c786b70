"""Which source files make up a task, and their digest. Nothing is imported to find out."""

import ast
import functools
import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from emberfl_shared.fields import Message

DIGEST_CHARACTERS = 16


@dataclass(frozen=True)
class Source:
    path: Path
    content: bytes


class Origin(Message):
    """Where a task's own code is."""

    path: Path  # of the module that is named in the task's source
    module: str = ""  # its name, unless it is given as a file
    folder: Path | None  # the file's, or that of the module's top package

    def find(self, name: str) -> Path | None:
        """The file of that module, if it is one of the task's own."""
        parts = name.split(".")
        if self.folder is None or (self.module and parts.pop(0) != self.module.partition(".")[0]):
            return None
        stem = self.folder.joinpath(*parts)
        paths = [stem / "__init__.py", *([stem.with_suffix(".py")] if parts else [])]
        return next((path for path in paths if path.is_file()), None)


def file_origin(source: str) -> Origin | None:
    """For a task that is given as `file.py:Class`."""
    path = Path(source.rpartition(":")[0]).absolute()
    return Origin(path=path, folder=path.parent) if path.name.endswith(".py") else None


def origin_by_path(source: str) -> Origin | None:
    """Also for `/folder/package.module:Class`, as which a published package is loaded."""
    where = source.rpartition(":")[0]
    if where.endswith(".py") or not where.startswith("/"):
        return file_origin(source)
    root, module = Path(where).parent, Path(where).name
    origin = Origin(path=root, module=module, folder=root / module.partition(".")[0])
    return origin.model_copy(update={"path": origin.find(module) or root / f"{module}.py"})


def read_sources(origin: Origin) -> dict[str, Source]:
    """The task's module and all of its own that it imports, by name.

    Import statements are read and not run, so one inside a function counts from the start.
    """
    sources = {origin.module: Source(origin.path, origin.path.read_bytes())}
    unread = [origin.module]
    while unread:
        module = unread.pop()
        for imported in _imports(module, sources[module]):
            if imported not in sources and (path := origin.find(imported)):
                sources[imported] = Source(path, path.read_bytes())
                unread.append(imported)
    return sources


def digest_on_disk(origin: Origin) -> str | None:
    try:
        return digest_sources(read_sources(origin))
    except OSError:
        return None


def digest_sources(sources: Mapping[str, Source]) -> str:
    """Neither where the files are nor how their lines end makes a difference."""
    texts = sorted((name, source.content.splitlines()) for name, source in sources.items())
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:DIGEST_CHARACTERS]


@functools.lru_cache(maxsize=256)
def _imports(module: str, source: Source) -> set[str]:
    """Every name that may be a module which this one needs, with the packages above each."""
    here = module.split(".")
    wanted = [here]
    if source.path.name == "__init__.py":
        here = [*here, "__init__"]
    with suppress(SyntaxError, ValueError):  # Importing it will say what is wrong.
        for node in ast.walk(ast.parse(source.content)):
            if isinstance(node, ast.Import):
                wanted += [alias.name.split(".") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = here[: -node.level] + (node.module.split(".") if node.module else [])
                wanted += [[*base, alias.name] for alias in node.names]
    return {".".join(parts[: n + 1]) for parts in wanted for n in range(len(parts))}

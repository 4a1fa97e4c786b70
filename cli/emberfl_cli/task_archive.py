"""Gathers the files of a task that is to be published, and reads its name and version."""

import ast
import asyncio
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from emberfl_agent.daemon.supervision import task_codes
from emberfl_agent.daemon.supervision.supervisor import Supervisor
from emberfl_agent.task_sources import digest_on_disk, origin_by_path, read_sources
from emberfl_agent.trainer_messages import Failed
from emberfl_shared.errors import EmberError
from emberfl_shared.publishing import archives
from emberfl_shared.settings_file import validate
from emberfl_shared.wire.publications import Statement, rank

_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY|PuTTY-User-Key-File-")
_JOIN_TOKEN = re.compile(rb"\bember1\.[\w-]{20}")


@dataclass(frozen=True)
class TaskArchive:
    statement: Statement
    packed: bytes
    digest: str | None
    names: list[str]
    left_out: dict[str, str]  # by name, with the reason


def gather(task: str) -> TaskArchive:
    """`file.py:Class` is that file and the modules beside it that it imports.

    `folder:Class` is every file in the folder that is neither hidden, a link nor a private key.
    """
    where, _, class_name = task.rpartition(":")
    if not (where and class_name.isidentifier()):
        raise EmberError("name the task as file.py:Class or folder:Class")
    path = Path(os.path.abspath(where))  # noqa: PTH100 - a link keeps its name, and "." gets one
    left_out: dict[str, str] = {}
    if path.is_dir():
        root, paths = path, list(_files_in(path, left_out))
        file = _file_defining(class_name, paths, where)
        entry = file.relative_to(root).as_posix()
        if (path / "__init__.py").is_file():  # A package, whose modules may import each other.
            root = path.parent
            module = file.relative_to(root).with_suffix("").parts
            entry = ".".join(part for part in module if part != "__init__")
    elif path.suffix == ".py" and path.is_file():
        root, file, entry, paths = path.parent, path, path.name, []
    else:
        raise EmberError(f"{where} is neither a .py file nor a folder")
    source = f"{root}/{entry}:{class_name}"
    origin = origin_by_path(source)
    assert origin
    imported = {found.path for found in read_sources(origin).values()}
    if missing := sorted(imported - set(paths)) if paths else []:
        raise EmberError(f"the task imports {missing[0]}, which is left out of its folder")
    files = {p.relative_to(root).as_posix(): p.read_bytes() for p in paths or imported}
    for name, content in files.items():
        if _PRIVATE_KEY.search(content):
            raise EmberError(f"{name} holds a private key, which must not be published")
    name, version = _name_and_version(file, class_name, source)
    if not rank(version):
        raise EmberError(f"`version` must be made of numbers, such as 2 or '1.4', not {version!r}")
    packed = archives.pack(files)
    signed = {"task": name, "entry": f"{entry}:{class_name}", "version": version}
    statement = validate(Statement, signed | {"sha256": hashlib.sha256(packed).hexdigest()})
    return TaskArchive(statement, packed, digest_on_disk(origin), sorted(files), left_out)


def _files_in(folder: Path, left_out: dict[str, str]) -> Iterator[Path]:
    count = size = 0
    unlisted = [folder]
    while unlisted:
        for path in sorted(unlisted.pop().iterdir()):
            name = path.relative_to(folder).as_posix()
            if path.name == "__pycache__":
                continue
            if path.name.startswith("."):
                left_out[name] = "hidden"
            elif path.is_symlink():
                left_out[name] = "a link"
            elif path.is_dir():
                unlisted.append(path)
            elif path.is_file():
                count, size = count + 1, size + path.stat().st_size
                archives.require_small(count, size)
                if _PRIVATE_KEY.search(content := path.read_bytes()):
                    left_out[name] = "a private key"
                elif path.name == "operator.json" or _JOIN_TOKEN.search(content):
                    left_out[name] = "a token"
                else:
                    yield path


def _file_defining(class_name: str, paths: list[Path], where: str) -> Path:
    defines = re.compile(rf"^class\s+{class_name}\b".encode(), re.MULTILINE)
    found = [path for path in paths if path.suffix == ".py" and defines.search(path.read_bytes())]
    if len(found) != 1:
        files = ", ".join(path.name for path in found) or "none does"
        raise EmberError(f"one file in {where} must define the class {class_name} ({files})")
    return found[0]


def _name_and_version(file: Path, class_name: str, source: str) -> tuple[str, str | None]:
    """Read without running the file if they are spelled out, so that signing needs no torch."""
    try:
        module = ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError) as error:
        raise EmberError(f"cannot read {file.name}: {error}") from None
    values = {}
    for found in module.body:
        for line in (
            found.body if isinstance(found, ast.ClassDef) and found.name == class_name else ()
        ):
            match line:
                case ast.Assign([ast.Name(key)], value) | ast.AnnAssign(ast.Name(key), _, value):
                    with suppress(ValueError, TypeError):
                        values[key] = str(ast.literal_eval(value or ""))
    if {"name", "version"} <= values.keys():
        return values["name"], values["version"]
    inspected = asyncio.run(task_codes.inspect(Supervisor(), source))
    if isinstance(inspected, Failed):
        cause = inspected.detail.strip().rpartition("\n")[2]
        raise EmberError(
            f"{class_name} does not spell out `name` and `version`, and cannot be loaded here "
            f"to find them: {cause}"
        )
    return inspected.name, inspected.version

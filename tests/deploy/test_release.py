"""deploy/release.py with real pip and virtual environments, on small stand-in wheels."""

import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from emberfl_agent.system import torch_version

DEPLOY = Path(__file__).parents[2] / "deploy"
release = SimpleNamespace(**runpy.run_path(str(DEPLOY / "release.py")))
JETSON_TORCH = "2.5.0a0+872d972e41.nv24.8"


def write_wheel(folder, name, version, *metadata):
    info, path = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
    heading = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", f"version = {version!r}")
        wheel.writestr(f"{info}/METADATA", "\n".join([*heading, *metadata]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


class Device:
    """Its owner has a Jetson's torch and an old NumPy, and newer ones are on offer."""

    def __init__(self, folder):
        self.folder, self.root, self.own = folder, folder / "opt", folder / "own"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.own], check=True)
        (self.packages,) = self.own.glob("lib/*/site-packages")
        for name, version in [("torch", JETSON_TORCH), ("numpy", "1.21.5")]:
            zipfile.ZipFile(write_wheel(folder, name, version)).extractall(self.packages)
        for name, version in [("torch", "2.16.0"), ("numpy", "1.26.4"), ("numpy", "2.4.0")]:
            write_wheel(folder, name, version)
        write_wheel(folder, "torchaudio", "2.11.1", "Requires-Dist: torch>=2.11")
        audio = write_wheel(folder, "torchaudio", "2.5.1", "Requires-Dist: torch (==2.5.1)\n")
        with zipfile.ZipFile(audio, "a") as wheel:
            wheel.writestr("torchaudio/lib/_torchaudio.so", "compiled against another torch")

    def build(self, version, *options):
        needs = ["numpy>=1.23", "torch; extra == 'train'", "torchaudio; extra == 'audio'"]
        metadata = ["Provides-Extra: train", "Provides-Extra: audio"]
        metadata += [f"Requires-Dist: {need}" for need in needs]
        wheel = self.folder / f"emberfl-{version}-py3-none-any.whl"
        if not wheel.exists():
            write_wheel(self.folder, "emberfl", version, *metadata)
        return self.call("build", f"--source={wheel}", *options)

    def call(self, action, *options):
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.folder)}
        return subprocess.run(
            [sys.executable, DEPLOY / "release.py", action, self.root, *options],
            env=os.environ | offline | {"PIP_CONSTRAINT": os.devnull},
            capture_output=True,
            text=True,
        )

    def adopt(self, built):
        assert built.returncode == 0, built.stderr
        (self.root / "current").unlink(missing_ok=True)
        (self.root / "current").symlink_to(built.stdout.strip())
        assert self.call("prune").returncode == 0

    def versions(self):
        show = "import emberfl, torch, numpy; print(emberfl.version, torch.version, numpy.version)"
        python = self.root / "current/bin/python"
        return subprocess.check_output([python, "-B", "-c", show], text=True).split()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.long
def test_the_devices_torch_is_left_alone_until_another_is_asked_for(tmp_path):
    device = Device(tmp_path)
    before = contents(device.packages)
    device.adopt(device.build("1", f"--python={device.own}/bin/python"))
    assert device.versions() == ["1", JETSON_TORCH, "1.26.4"]

    device.adopt(device.build("2", "--task=speech"))
    assert device.versions() == ["2", JETSON_TORCH, "1.26.4"]
    (packages,) = device.root.glob("current/lib/*/site-packages")
    assert (packages / "torchaudio-2.5.1.dist-info").exists()
    assert not list(packages.glob("torchaudio/lib/*.so"))

    device.adopt(built := device.build("2", "--torch=torch==2.16.0"))
    assert "--torch '' goes back" in built.stderr
    assert device.versions() == ["2", "2.16.0", "1.26.4"]
    assert len(list(device.root.glob("releases/*"))) == 1
    assert contents(device.packages) == before


def test_choices_outlive_an_uninstall(tmp_path):
    (tmp_path / "complete.json").write_text('{"choices": {"extras": "audio", "torch": "torch==9"}}')
    choices = release.choose(tmp_path, {"torch": None}, "images")
    assert (choices.extras, choices.torch) == ("audio,images", "torch==9")


def python_on(machine, **versions):
    return release.Python("python3", [3, 11], machine, versions)


def test_torch_is_installed_only_where_there_is_none_and_a_light_one_exists():
    assert release.torch_to_install(python_on("aarch64"), "") == "torch==2.9.1"
    assert release.torch_to_install(python_on("aarch64", torch="2.10.0"), "") is None
    with pytest.raises(release.InstallError, match="CUDA"):
        release.torch_to_install(python_on("x86_64"), "")


def test_a_torch_that_is_too_old_is_not_kept():
    assert release.LEAST_TORCH == torch_version.LEAST_TORCH
    assert release.torch_to_install(python_on("aarch64", torch="1.13.0a0"), "") == "torch==2.9.1"
    assert (
        release.torch_to_install(python_on("aarch64", torch="2.1.0a0+41361538.nv23.6"), "") is None
    )
    with pytest.raises(release.InstallError, match=r"torch 2\.0\.1 is older than the 2\.1"):
        release.torch_to_install(python_on("x86_64", torch="2.0.1"), "")


def test_on_a_jetson_a_torch_with_a_plain_version_is_nvidias_too(monkeypatch, tmp_path):
    versions = {"torch": "2.8.0"}
    monkeypatch.setitem(release.pins.__globals__, "JETSON", tmp_path / "missing")
    assert not release.needs_plain_torchaudio(versions)
    monkeypatch.setitem(release.pins.__globals__, "JETSON", tmp_path)
    assert release.needs_plain_torchaudio(versions) and "numpy<2" in release.pins(versions)
    assert not release.needs_plain_torchaudio(versions | {"torchaudio": "2.8.0"})
    with pytest.raises(release.InstallError, match="older"):  # Ours would lose the GPU.
        release.torch_to_install(python_on("aarch64", torch="2.0.0+nv23.05"), "")


@pytest.mark.parametrize(
    ("versions", "pins"),
    [
        ({"torch": "2.9.1"}, "torch==2.9.1 torchaudio==2.9.*"),
        ({"torch": JETSON_TORCH}, f"torch=={JETSON_TORCH} torchaudio==2.5.* numpy<2"),
        ({"torch": "2.13.0+cpu", "numpy": "2.4.6"}, "torch==2.13.0+cpu"),
        ({"torch": "2.1.0", "torchaudio": "2.1.1"}, "torch==2.1.0 torchaudio==2.1.1 numpy<2"),
    ],
)
def test_what_goes_with_a_torch_is_held_to_it(versions, pins):
    assert release.pins(versions) == pins.split()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("https://example.org/emberfl.git@v1", "git+https://example.org/emberfl.git@v1"),
        ("git+https://example.org/emberfl", "git+https://example.org/emberfl"),
        ("git@example.org:lab/emberfl.git", "git+ssh://git@example.org/lab/emberfl.git"),
    ],
)
def test_a_git_url_is_taken_as_git_takes_it(typed, meant):
    assert release.pip_source(typed) == meant


def test_a_bare_name_is_never_looked_up():
    with pytest.raises(release.InstallError, match="not a folder"):
        release.pip_source("emberfl-from-a-stranger")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ember1.secret"], "other users can read"),
        (["--token=ember1.secret"], "other users can read"),
        (["--tsak", "mnist"], "no such option: --tsak"),
        (["--task", "mnist"], "go together"),
        (["--task=mnist", "--data=missing"], "data folder missing does not exist"),
        (["--task=a.py:A", "--data=."], "task file a.py does not exist"),
        (["--name"], "needs a value"),
        (["--key-holder", "--trust=a.pub"], "key a.pub does not exist"),
    ],
)
def test_the_installer_names_a_mistake_and_never_repeats_a_token(tmp_path, arguments, cause):
    done = subprocess.run(
        [DEPLOY / "install", *arguments], cwd=tmp_path, capture_output=True, text=True, input=""
    )
    assert done.returncode == 1
    assert cause in done.stderr
    assert "secret" not in done.stderr

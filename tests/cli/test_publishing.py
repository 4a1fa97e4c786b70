"""`emberfl task`, and the keys and files that it takes."""

import io
import shutil
import subprocess
import zipfile

import pytest
from click.testing import CliRunner

from emberfl_agent.main import main as agent
from emberfl_agent.storage.home import Home
from emberfl_cli import task_archive
from emberfl_shared.client.joining import Membership
from emberfl_shared.errors import EmberError
from emberfl_shared.publishing import archives, signatures
from emberfl_shared.wire.publications import Statement, key_fingerprint
from tests.support.signing import write_key

TASK = "import helper\nclass Mine(Base):\n    name = 'task'\n    version: int = 2\n"
STATEMENT = Statement(task="task", entry="a.py:A", version="1", sha256="0" * 64)
needs_keygen = pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs OpenSSH")


def keygen(path, *options, passphrase=""):
    command = ["ssh-keygen", "-q", "-a", "1", "-N", passphrase, "-f", path, *options]
    subprocess.run(command, check=True)
    return path


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "mine.py").write_text(TASK)
    for name in ("helper.py", "unused.py", "words.txt"):
        (folder / name).write_text("# nothing")
    return folder


def names_in(task):
    return zipfile.ZipFile(io.BytesIO(task_archive.gather(task).packed)).namelist()


@needs_keygen
@pytest.mark.slow
@pytest.mark.parametrize("kind", [["ed25519"], ["ecdsa"], ["rsa", "-b", "2048"]], ids=str)
def test_keys_of_ssh_keygen_sign(tmp_path, kind):
    key = keygen(tmp_path / "key", "-t", *kind, passphrase="open sesame")
    with pytest.raises(EmberError, match="passphrase is wrong"):
        signatures.read_private_key(key, lambda: "a guess")
    signed = signatures.sign(STATEMENT, signatures.read_private_key(key, lambda: "open sesame"))
    assert signed.key == signatures.read_public_key(key.with_suffix(".pub"))
    assert signatures.is_signed(signed)
    assert not signatures.is_signed(signed.model_copy(update={"version": "2"}))
    listed = subprocess.run(["ssh-keygen", "-l", "-f", key], capture_output=True, text=True)
    assert key_fingerprint(signed.key) in listed.stdout


@needs_keygen
def test_the_wrong_file_for_a_key_is_named(tmp_path):
    weak = keygen(tmp_path / "weak", "-t", "rsa", "-b", "1024")
    public = write_key(private := tmp_path / "key")
    for path, why in ((public, "is the public key"), (weak, "2048"), (tmp_path / "no", "No such")):
        with pytest.raises(EmberError, match=why):
            signatures.read_private_key(path, input)
    (tmp_path / "text").write_text("ssh-ed25519 " + "A" * 41)
    for path, why in ((private, "is a private key"), (tmp_path / "text", "no Ed25519")):
        with pytest.raises(EmberError, match=why):
            signatures.read_public_key(path)


def test_a_file_brings_its_imports_and_a_folder_no_secrets(folder):
    write_key(folder / "signing").unlink()
    (folder / ".git").mkdir()
    for name in (".env", ".git/config", "operator.json"):
        (folder / name).write_text("secret")
    (folder / "token").write_text("ember1." + "x" * 40)
    (folder / "link").symlink_to(folder / ".env")
    assert names_in(f"{folder}/mine.py:Mine") == ["helper.py", "mine.py"]
    assert names_in(f"{folder}:Mine") == ["helper.py", "mine.py", "unused.py", "words.txt"]
    (folder / "__init__.py").touch()
    assert task_archive.gather(f"{folder}:Mine").statement.entry == "work.mine:Mine"


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("mine.py", TASK.replace("2", "'beta'"), "made of numbers"),
        ("mine.py", TASK + "def (", "cannot read mine.py"),
        ("unused.py", TASK, "one file in .* must define"),
        ("weights", None, "at most 20 MB"),
    ],
)
def test_a_task_that_cannot_travel_is_refused_with_the_cause(folder, name, content, why):
    with (folder / name).open("w") as file:
        file.write(content) if content else file.truncate(archives.MAX_UNPACKED_BYTES + 1)
    with pytest.raises(EmberError, match=why):
        task_archive.gather(f"{folder}:Mine")


@pytest.mark.slow
def test_publishing_says_who_lacks_it_and_leaves_the_key_here(served, folder):
    served.join("wary")
    write_key(key := folder / "key")
    said = served.emberfl("task", "publish", f"{folder}:Mine", "--key", key)
    assert "Left out: key (a private key)" in said.stderr
    assert "No device with this task trusts the key" in said.stderr
    assert "does not trust this key" in served.emberfl("task", "list").stdout
    (listed,) = served.json("task", "list")
    stored = served.state / "blobs" / "tasks" / listed["sha256"]
    assert (listed["version"], "key" in zipfile.ZipFile(stored).namelist()) == ("2", False)


def test_an_owner_adds_and_removes_a_key(tmp_path):
    home, public = Home(tmp_path / "home"), write_key(tmp_path / "key")
    home.save_membership(Membership(name="a", addresses=[], ca=None, server_name=None))

    def run(*arguments):
        return CliRunner().invoke(agent, [*map(str, arguments), "--home", str(home.path)])

    assert "needs a trusted key" in run("task", "add", "published:t", "--data", tmp_path).stderr
    assert run("trust", "add", public).exit_code == 0
    assert run("task", "add", "published:t", "--data", tmp_path).exit_code == 0
    assert run("trust", "remove", run("trust", "list").stdout.split()[0]).exit_code == 0
    assert home.settings().trusted_keys == []
    assert "does not trust" in run("trust", "remove", public).stderr

import pytest

from emberfl_shared.durations import spoken
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import read_settings
from emberfl_shared.wire.trust import JoinToken

HEAD = 'name = "digits"\ntask = "mnist"\n'


@pytest.fixture
def read(tmp_path):
    def reading(text, encoding="utf-8"):
        (tmp_path / "job.toml").write_bytes(text.encode(encoding))
        return read_settings(JobSpec, tmp_path / "job.toml")

    return reading


@pytest.mark.parametrize(
    ("written", "seconds"),
    [('"10m"', 600), ('"1h 30m"', 5400), ('"1.5 Hours"', 5400), ("90", 90), ('"0.5"', 0.5)],
)
def test_deadlines_as_people_write_them(read, written, seconds):
    assert read(f"{HEAD}deadline = {written}").deadline == seconds


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lerning_rate = 0.1", "unknown key 'lerning_rate' (did you mean 'learning_rate'?)"),
        ("epsilon = 3", "unknown key 'epsilon' (move it under [privacy])"),
        ("Rounds = 3", "did you mean 'rounds'"),
        ("rounds = 0", "rounds: use a whole number from 1 to a million"),
        ("rounds = true", "rounds: Input should be a"),
        ("learning_rate = nan", "learning_rate"),
        ('deadline = "1:30"', "could be hours or minutes"),
        ('deadline = "soon"', "not a length of time"),
        ('deadline = "inf"', "not a length of time"),
        ('checkpoint = "often"', "or a number of steps"),
        ("quorum = 11", "above devices_per_round"),
        ("rounds = \n", "line 3"),
        ("[params]\nwidth = 3\nrounds = 30", "'rounds' is under [params]"),
        ("[params]\nsince = 2026-01-01", "params.since"),
        ("x = " + "[" * 5000, "not valid TOML"),
    ],
)
def test_a_mistake_is_named(read, line, message):
    with pytest.raises(EmberError) as refusal:
        read(HEAD + line)
    assert message in str(refusal.value)


def test_a_file_from_notepad_reads_the_same(read):
    assert read(HEAD.replace("\n", "\r\n"), "utf-8-sig") == read(HEAD)
    with pytest.raises(EmberError, match="save it as UTF-8"):
        read(HEAD, "utf-16")


def test_a_name_cannot_be_a_path(read):
    with pytest.raises(EmberError, match="name: use up to 63 letters"):
        read('name = "../x"\ntask = "t"')


def test_spoken_lengths():
    said = [spoken(seconds) for seconds in (0, 0.0123, 1.5, 90, 600, 108_000, 1e9)]
    assert said == ["0 s", "12.3 ms", "1.5 s", "90 s", "10 min", "30 h", "11,574 d"]


def test_a_join_token_survives_wrapping_but_not_cutting():
    token = JoinToken(addresses=["https://a"], ca_sha256="0" * 64, server_name="n", secret="s" * 43)
    text = token.encode()
    assert JoinToken.decode(f" {text[:70]}\r\n{text[70:]}\n") == token
    for length in range(len(text) - 1):
        with pytest.raises(EmberError, match="join token"):
            JoinToken.decode(text[:length])

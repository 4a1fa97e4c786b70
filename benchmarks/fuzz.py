"""Fuzzes the parsers of outside bytes with atheris: each must accept, or refuse with its own error.

    pip install atheris
    python -m benchmarks.fuzz                    # every target, each in a process of its own
    python -m benchmarks.fuzz codec --seconds 600
    python -m benchmarks.fuzz codec --replay crash-...

A target fails on any other exception, on a warning, and past a cap on time or memory. libFuzzer
then writes the input to the current folder.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

INSTRUMENTED = ["emberfl_shared", "emberfl_agent"]
with atheris.instrument_imports(include=INSTRUMENTED):
    from tests.proof.parsers import TARGETS

SECONDS_AN_INPUT, RESIDENT_MB, ADDRESS_SPACE_MB, INPUT_BYTES = 2, 512, 2048, 1 << 17


def fuzz(name, seconds, replay):
    parse, examples = TARGETS[name]
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_MB << 20,) * 2)
    warnings.simplefilter("error")
    caps = [f"-timeout={SECONDS_AN_INPUT}", f"-rss_limit_mb={RESIDENT_MB}"]
    caps += [f"-max_len={INPUT_BYTES}", f"-max_total_time={seconds}"]
    for number, example in enumerate(examples() if replay.is_dir() else ()):
        (replay / str(number)).write_bytes(example)
    options = [*caps, "-seed=1", "-print_final_stats=1", str(replay)]
    atheris.Setup([name, *options], atheris.instrument_func(parse))
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--replay", type=Path, help="one input, or a corpus folder to go on from")
    options = parser.parse_args()
    if options.replay:
        fuzz(options.targets[0], options.seconds, options.replay)
    print("| Target | Inputs | Edges | Peak MB | CPU-s | Outcome |\n" + "|---" * 6 + "|")
    clean = [_in_own_process(name, options.seconds) for name in options.targets]
    sys.exit(not all(clean))


def _in_own_process(name, seconds):
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    with tempfile.TemporaryDirectory() as corpus:
        command = [sys.executable, "-m", "benchmarks.fuzz", name, f"--seconds={seconds}"]
        ended = subprocess.run(
            [*command, "--replay", corpus], capture_output=True, errors="replace"
        )
    spent = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before
    if ended.returncode:
        print(ended.stdout[-3000:], ended.stderr[-1500:], file=sys.stderr)
    labels = ("number_of_executed_units:", "cov:", "peak_rss_mb:")
    figures = " | ".join(ended.stderr.rpartition(label)[2].split()[0] for label in labels)
    outcome = "FAILED" if ended.returncode else "clean"
    print(f"| {name} | {figures} | {spent:.0f} | {outcome} |", flush=True)
    return not ended.returncode


if __name__ == "__main__":
    main()

"""Jobs, and their closed rounds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from emberfl_cli.render import scores, words
from emberfl_cli.render.console import Tinted, one_line, paint
from emberfl_cli.render.tables import Cell, facts, section, table
from emberfl_shared import cron
from emberfl_shared.display import privacy
from emberfl_shared.display.task_names import versioned
from emberfl_shared.display.verdicts import verdict_of
from emberfl_shared.durations import spoken
from emberfl_shared.views import JobSummary, JobView, Participation, RoundView, Spending

ROUND_HEADINGS = ("ROUND", "TIME", "DELIVERED", "LATE", "UP", "DOWN", "LOSS", "VALIDATION")
SHOWN_ROUNDS = 15
SHOWN_NOTES = 5  # of each round, and of each kind for the job
BRIEF_METRICS = 2  # where a line has no room for all


def listing(jobs: Iterable[JobSummary]) -> list[str]:
    rows = (
        (j.name, j.task, _state(j), f"{j.rounds_done}/{j.rounds_planned}", _left(j), j.reason)
        for j in jobs
    )
    return table(("NAME", "TASK", "STATE", "ROUNDS", "LEFT", "STATUS"), rows)


def detail(job: JobView) -> list[str]:
    kept, shown = job.kept_rounds, job.rounds[-SHOWN_ROUNDS:]
    refusals = privacy.refusals(job)
    thinned = f"rounds 1 to {job.thinned_rounds:,} keep only their figures; see `job history`"
    lines = facts(
        [
            ("Job", f"{job.name} (task {versioned(job.task, job.task_code)})"),
            ("State", _state(job)),
            ("Status", job.reason),
            ("Rounds", f"{job.rounds_done:,} of {job.rounds_planned:,}"),
            ("Repeats", _repeats(job)),
            ("Time left", _left(job)),
            *_privacy(job),
            ("Statistics", f"emberfl data --job {job.name}" if job.spec.statistics else None),
            ("Validation", _scores(job)),
            *(scores.summary(job.evaluation) if job.evaluation else ()),
            *_by_device("Unable", job.unable, job.unable_count),
            *_by_device("Refused by", refusals, len(refusals)),
            *_by_device("Left out", *privacy.left_out_otherwise(job)),
            *_by_device("Doubt", job.doubts, len(job.doubts)),
            *(("Peer", f"{name}: {state}") for name, state in job.peers.items()),
            ("Labels", job.labels_unchecked and f"unchecked: {job.labels_unchecked}"),
            *spending(job.spent),
            ("Devices", _participation(job.participation)),
            ("Thinned", thinned if job.thinned_rounds else None),
            ("Kept models", f"rounds {kept[0]} to {kept[-1]}" if kept else None),
            *_promoted(job),
            *(("Advice", Tinted(tip, "yellow")) for tip in job.advice),
        ]
    )
    if job.evaluation:
        lines += scores.tables(job.evaluation, job.spec.params)
    if shown:
        lines += section(table(ROUND_HEADINGS, map(_round_row, shown)))
    rounds = [*shown, *filter(None, [job.current])]
    return lines + section([note for round_ in rounds for note in _notes(job.name, round_)])


def status(job: JobView) -> str:
    parts = [f"{job.name}: {job.reason}", (_scores(job) or "") + basis(job)]
    if job.evaluation and job.evaluation.withheld:
        parts.append(f"no figure for {', '.join(job.evaluation.withheld)} (see `job show`)")
    if job.evaluation and job.evaluation.missing_count:
        parts.append(f"{words.counted(job.evaluation.missing_count, 'device')} not scored")
    return one_line("; ".join(filter(None, parts)))


def round_line(round_: RoundView, planned: int) -> str:
    if round_.rolled_back_to is not None:
        return f"round {round_.number}/{planned}: rolled back to round {round_.rolled_back_to}"
    asked = len(round_.delivered) + round_.missed
    loss = "" if round_.loss is None else f", loss {round_.loss:.3f}"
    problems = "".join(f"; {device}: {why}" for device, why in list(round_.problems.items())[:3])
    return one_line(
        f"round {round_.number}/{planned}: {len(round_.delivered)} of {asked} delivered "
        f"in {spoken(round_.seconds)}{loss}{problems}"
    )


def basis(round_: RoundView | JobSummary) -> str:
    """What a round's scores rest on, which differs from round to round."""
    if not (round_.metrics and round_.scored_samples and round_.scored_devices):
        return ""
    samples = words.counted(round_.scored_samples, "sample")
    return f" ({samples}, {words.counted(round_.scored_devices, 'device')})"


def spending(spent: Spending) -> list[tuple[str, Cell]]:
    steps, seconds = spent.rescued_steps, spent.rescued_seconds
    worth = f" ({spoken(seconds)} of training)" if seconds else ""
    return [
        ("Traffic", f"{words.size(spent.bytes_up)} up, {words.size(spent.bytes_down)} down"),
        ("Energy", None if spent.joules is None else f"{spent.joules / 3600:.3g} Wh"),
        ("Rescued", f"{words.counted(steps, 'step')}{worth}, by checkpoints" if steps else None),
    ]


def _state(job: JobSummary) -> Tinted:
    return words.state(job.status)


def _repeats(job: JobView) -> str | None:
    if not job.spec.every:
        return None
    rounds, runs = words.counted(job.spec.rounds, "round"), words.counted(job.runs_done or 0, "run")
    return f"{rounds} {cron.described(job.spec.every)}; {runs} done"


def _left(job: JobSummary) -> str | None:
    return f"about {spoken(job.seconds_left)}" if job.seconds_left else None


def _scores(job: JobSummary) -> str | None:
    return f"{words.scores(job.metrics)} after round {job.metrics_round}" if job.metrics else None


def _privacy(job: JobView) -> Iterator[tuple[str, Cell]]:
    if job.privacy:
        yield "Protected by", privacy.protection(job.privacy)
        yield from privacy.facts(job.privacy)
        for holder in job.privacy.awaited_key_holders:
            yield "Awaited", Tinted(f"key holder {holder}", "yellow")


def _promoted(job: JobView) -> Iterator[tuple[str, Cell]]:
    if job.judged and job.judged.verdict:
        yield "Gate", f"round {job.judged.round} {verdict_of(job.judged)}"
    if promoted := job.promoted:
        total = words.counted(promoted.held_count + promoted.awaited_count, "device")
        undone = " (since rolled back)" * (promoted.round in job.undone_rounds)
        named = f" as {promoted.name}" * (promoted.name not in (None, job.name))
        yield (
            "Promoted",
            f"round {promoted.round}{named}{undone}, held by {promoted.held_count:,} of {total}",
        )
        untrained = promoted.untrained
        due = [name for name in promoted.awaited_by if name not in untrained][:SHOWN_NOTES]
        yield "Yet to fetch", words.listed(due, promoted.awaited_count - len(untrained))
        if untrained:
            names = words.listed(untrained[:SHOWN_NOTES], len(untrained))
            yield "Not installed", f"{names}: no local tensors were trained there by that round"


def _by_device(title: str, reasons: Mapping[str, str], total: int) -> Iterator[tuple[str, Cell]]:
    shown = list(reasons.items())[:SHOWN_NOTES]
    for device, why in shown:
        yield title, Tinted(f"{device}: {why}", "yellow")
    if total > len(shown):
        yield title, Tinted(f"{total - len(shown):,} more; see --json", "yellow")


def _participation(shares: Participation) -> str | None:
    if not shares.most:
        return None
    least = "" if shares.fewest == shares.most else f"{shares.fewest:,} to "
    never = f"; {shares.never_asked:,} never" if shares.never_asked else ""
    asked = f"each asked {least}{words.counted(shares.most, 'time')}"
    return f"{asked}{never} (evenness {shares.evenness:.2f})"


def _round_row(round_: RoundView) -> Sequence[Cell]:
    return (
        f"{round_.number}{' (undone)' * round_.undone}",
        spoken(round_.seconds),
        f"{len(round_.delivered)}/{len(round_.delivered) + round_.missed}"
        if round_.rolled_back_to is None
        else f"back to {round_.rolled_back_to}",
        str(len(round_.late)) if round_.late else None,
        words.size(round_.bytes_up),
        words.size(round_.bytes_down),
        None if round_.loss is None else f"{round_.loss:.4g}",
        words.scores(round_.metrics, BRIEF_METRICS) + basis(round_),
    )


def _notes(job: str, round_: RoundView) -> Iterator[str]:
    remarks = [(f"{device}: {why}", "yellow") for device, why in round_.problems.items()]
    remarks += [(f"{device}: {note}", "") for device, note in round_.notes.items()]
    if round_.undone or round_.rolled_back_to is not None:
        remarks = remarks[: len(round_.problems)]  # The table tells of the rollback.
    for remark, colour in remarks[:SHOWN_NOTES]:
        yield paint(f"round {round_.number}, {remark}", colour)
    if (more := len(remarks) - SHOWN_NOTES) > 0:
        yield f"round {round_.number}: {more:,} more in `emberfl round show {job} {round_.number}`"
    if round_.skipped_samples:
        yield f"round {round_.number}: {words.counted(round_.skipped_samples, 'sample')} skipped"

from hypothesis import given
from hypothesis import strategies as st

from emberfl_aggregator.decisions import rounds, selection
from emberfl_aggregator.decisions.rounds import (
    Close,
    Delivered,
    Extended,
    Failed,
    Recruit,
    Recruited,
    Returned,
    Rules,
    Tick,
    advance,
)

DEVICES = list("abcdef")


def play(*timed_events, cohort=3, quorum=2):
    state, effects = rounds.open_round(Rules(cohort, quorum, 100), 0), []
    for now, event in timed_events:
        state, effects = advance(state, event, now)
    return state, effects


def test_it_closes_early_once_everyone_has_answered():
    _, [close] = play(
        (0, Recruited("abc")), (1, Delivered("b")), (2, Delivered("a")), (3, Failed("c"))
    )
    assert (close.delivered, close.missed) == (["a", "b"], [])


def test_it_waits_for_a_silent_device_until_the_deadline():
    start = (0, Recruited("abc")), (1, Delivered("a")), (2, Delivered("b"))
    assert play(*start, (99, Tick("c")))[1] == []
    _, [close] = play(*start, (100, Tick("c")))
    assert close.missed == ["c"]


def test_only_overtime_frees_the_places_of_silent_devices():
    assert play((0, Recruited("abc")), (40, Tick("ab")))[1] == []
    _, effects = play((0, Recruited("abc")), (100, Tick("ab")))
    assert effects == [Recruit(2, frozenset("abc"))]


def test_slow_devices_bring_no_stand_ins_however_late():
    assert play((0, Recruited("abc")), (10_000, Tick()))[1] == []


def test_a_return_in_overtime_restarts_the_clock():
    state, _ = play((0, Recruited("abc")), (100, Tick("abc")), (5000, Returned("a")))
    assert state.deadline_at == 5100


def test_a_return_does_not_prolong_a_round_that_has_its_quorum():
    _, [close] = play(
        (0, Recruited("abc")), (1, Delivered("a")), (2, Delivered("b")), (101, Returned("c"))
    )
    assert close.missed == ["c"]


def test_a_failed_device_is_asked_again_only_if_the_quorum_needs_it():
    assert play((0, Recruited("abc")), (1, Failed("a")))[1] == [Recruit(1, frozenset("abc"))]
    _, effects = play((0, Recruited("abc")), (1, Failed("a")), (2, Failed("b")))
    assert effects == [Recruit(2, frozenset("c"))]


device = st.sampled_from(DEVICES)
event = st.one_of(
    st.builds(Tick, st.sets(device)),
    st.builds(Delivered, device),
    st.builds(Failed, device),
    st.builds(Returned, device),
    st.builds(Extended, st.floats(0, 50)),
)


@given(st.integers(1, 4), st.integers(0, 4), st.lists(st.tuples(st.floats(0, 60), event)))
def test_any_history_closes_at_most_once_with_a_quorum_and_loses_no_delivery(
    quorum, spare, history
):
    state, now = rounds.open_round(Rules(quorum + spare, quorum, 100), 0), 0
    closes, delivered = [], set()
    for delay, happening in [(0, Tick()), *history]:
        now += delay
        if isinstance(happening, Delivered) and not state.closed:
            delivered |= {happening.device} & set(state.devices(*rounds.UNDECIDED))
        state, effects = advance(state, happening, now)
        for effect in effects:
            if isinstance(effect, Close):
                closes.append(effect)
            else:
                free = sorted(set(DEVICES) - effect.exclude)[: effect.count]
                state, _ = advance(state, Recruited(free), now)
        assert set(state.devices("delivered")) == delivered
    assert len(closes) == state.closed
    assert all(set(close.delivered) == delivered and len(delivered) >= quorum for close in closes)


def test_selection_is_seeded_and_even():
    fleet = [f"pi-{n}" for n in range(20)]
    assert selection.draw(fleet, 5, 1, 7) == selection.draw(fleet[::-1], 5, 1, 7)
    assert selection.draw(fleet, 5, 1, 7) != selection.draw(fleet, 5, 2, 7)
    drawn = [name for number in range(1000) for name in selection.draw(fleet, 5, 0, number)]
    assert all(200 < drawn.count(name) < 300 for name in fleet)

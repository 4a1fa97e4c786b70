"""Fills an aggregator's database with an invented fleet and a job's past, in seconds.

Use it on an `Aggregator` in this process, or on a state folder that `emberfl serve` opens later:

    aggregator = open_state(folder)
    populate(aggregator, devices=10_000, rounds=1_000)
    aggregator.database.close()
"""

import math
import random
from collections import defaultdict

import numpy as np
from sqlalchemy import insert

from emberfl_aggregator.service.context import Aggregator, Heartbeats
from emberfl_aggregator.store import tables
from emberfl_aggregator.store.stores import Stores, StoreUrls
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.wire.layout import TensorSpec
from emberfl_shared.wire.troubles import ERROR_MEANINGS
from emberfl_shared.wire.trust import Trust, hash_secret

TASK, STEPS, DEADLINE = "speech", 200, 300.0
OPEN_FOR = 0.5 * DEADLINE  # the age of the last round
UPDATE_BYTES = 1_300_000
SITES = ("north", "south", "harbour", "ridge")
BOARDS = ("pi4", "pi5", "jetson")


def open_state(folder):
    return Aggregator(
        Stores(StoreUrls(folder)),
        ["https://localhost"],
        Trust(ca=None, server_name=None),
        Heartbeats(),
    )


def populate(aggregator, devices, rounds, *, cohort=20, job="keywords", seed=0):
    """`rounds` are closed and one more is open. Devices that are online stay so for a day."""
    model = aggregator.models.save(job, {"w": np.zeros(4, np.float32)})
    layout = {"w": TensorSpec(dtype="float32", shape=(4,), role="parameter")}
    pins = {"layout_sha256": aggregator.models.save_layout(job, layout), "task_version": "1"}
    spec = JobSpec(
        name=job,
        task=TASK,
        rounds=rounds + max(rounds // 2, 5),
        devices_per_round=min(cohort, devices),
        steps=STEPS,
        deadline=DEADLINE,
    )
    past = _Past(spec, model, aggregator.clock(), random.Random(seed))
    past.invent(devices, rounds, pins)
    with aggregator.transaction() as change:
        for table in tables.METADATA.sorted_tables:
            if rows := past.rows[table.name]:
                change.session.connection().execute(insert(table), rows)


class _Past:
    def __init__(self, spec, model, now, chance):
        self.spec, self.model, self.now, self.chance = spec, model, now, chance
        self.rows = defaultdict(list)

    def invent(self, devices, rounds, pins):
        began = self.now - OPEN_FOR - DEADLINE * (rounds + 1)
        self.devices = {row["name"]: row for row in map(self._device, range(devices))}
        self.parts = {name: self._participant(name) for name in self.devices}
        names, spec = list(self.devices), self.spec.model_dump(mode="json")
        for name in names:
            self._tell(began, "joined", f"{name} joined", device=name)
        job = {"name": self.spec.name, "task": TASK, "submitted_at": began, "changing_bytes": 16}
        self.rows["jobs"].append(job | pins | {"spec": spec, "submitted_spec": spec})
        story = f"job {self.spec.name} was submitted"
        self._tell(began, "job_submitted", story, actor="operator", job=self.spec.name)
        online = [name for name in names if self.devices[name]["expected_by"] > self.now]
        for number in range(rounds + 2):
            pool = online if number > rounds else names
            asked = min(self.spec.devices_per_round, len(pool)) if number else 0
            self._round(number, began + number * DEADLINE, self.chance.sample(pool, asked))
        self.rows["events"].sort(key=lambda event: event["at"])
        self.rows["devices"] = list(self.devices.values())
        self.rows["participants"] = [part for part in self.parts.values() if part["asked"]]

    def _device(self, number):
        chance, site = self.chance, SITES[number % len(SITES)]
        name, on_mains = f"{site}-{number + 1:04}", chance.random() < 0.4
        labels = (f"site={site}", f"board={chance.choice(BOARDS)}")
        self.rows["offers"].append({"task": TASK, "device": name})
        self.rows["labels"] += [{"label": label, "device": name} for label in labels]
        offline, flat = number % 23 == 5, number % 37 == 7
        last_seen = self.now - (chance.uniform(600, 200_000) if offline else chance.uniform(0, 50))
        battery = None if on_mains else chance.randint(25, 100)
        return {
            "name": name,
            "credential_sha256": hash_secret(f"{name}-{chance.random()}"),
            "run": "run-1",
            "last_seen": last_seen,
            "expected_by": last_seen + (85 if offline else 86_400),
            "battery_percent": chance.randint(4, 15) if flat else battery,
            "on_mains": on_mains and not flat,
            "bandwidth": chance.lognormvariate(12, 0.5),
            "celsius": chance.randint(38, 71),
            "pause": "low_battery" if flat else None,
            "error": ERROR_MEANINGS["disk_full"] if number % 101 == 11 else None,
            "quarantined": number % 409 == 17,
            "power_cuts": 0,
            "latest_assignment": None,
        }

    def _participant(self, name):
        pace = self.chance.uniform(0.5, 1.0)
        known = {"step_seconds": pace, "work_seconds": pace * STEPS, "joules_per_step": 3 * pace}
        return known | {"job": self.spec.name, "device": name, "asked": 0, "counted": 0}

    def _round(self, number, opened, asked):
        job, is_open = self.spec.name, opened + DEADLINE > self.now
        made = [self._assignment(number, opened, name) for name in asked]
        ended = [a for a in made if a["ended_at"]]
        updates = sum(a["state"] == "delivered" for a in made)
        closed = None if is_open else max((a["ended_at"] for a in made), default=opened + 5)
        reason = "every device answered; " if updates == len(made) else "the deadline passed; "
        reason += f"{updates} of {len(made)} delivered"
        left = math.exp(-5 * number / self.spec.rounds) * self.chance.uniform(0.94, 1.06)
        scores = {"accuracy": 0.93 - 0.7 * left, "loss": 0.26 + 2 * left}
        rescued = sum(a["rescued_steps"] for a in ended)
        self.rows["assignments"] += made
        self.rows["rounds"].append(
            {
                "job": job,
                "number": number,
                "kind": "train" if number else "initialize",
                "state": "open" if is_open else "closed",
                "reason": f"{updates} of {len(made)} delivered" if is_open else reason,
                "cohort": len(made) or 1,
                "quorum": max(len(made) // 2, 1),
                "deadline": DEADLINE,
                "deadline_at": opened + DEADLINE,
                "opened_at": opened,
                "watched_at": closed or self.now,
                "closed_at": closed,
                "base_model": self.model if number else None,
                "model": None if is_open else self.model,
                "loss": 0.2 + 2.1 * left if made and not is_open else None,
                # Devices score a model in the round after the one that made it.
                "metrics": scores if opened + 2 * DEADLINE <= self.now else {},
                "updates": 0 if is_open else updates,
                "missed": 0 if is_open else len(made) - updates,
                "bytes_up": sum(a["bytes_up"] for a in ended),
                "bytes_down": sum(a["bytes_down"] for a in ended),
                "joules": sum(2.2 * a["step"] for a in ended),
                "rescued_steps": rescued,
                "rescued_seconds": 0.75 * rescued,
            }
        )
        if made and not is_open:
            story = f"round {number} of {job} closed: {reason}"
            self._tell(closed, "round_closed", story, job=job, number=number)

    def _assignment(self, number, opened, name):
        device, part, job = self.devices[name], self.parts[name], self.spec.name
        interval, age = self.chance.choice((20, 25, 40, 50)), min(self.now - opened, DEADLINE)
        story = self._story(part["step_seconds"], interval, UPDATE_BYTES / device["bandwidth"])
        marks = [mark for mark in story if mark[1] <= age]
        took = story[-1][1] + UPDATE_BYTES / device["bandwidth"]
        state = "delivered" if took <= age else "missed" if age == DEADLINE else "working"
        saves = [step for kind, _, step in marks if kind == "checkpoint"]
        resumes = [step for kind, _, step in marks if kind == "resume"]
        told = {"cut": "back after a cut at about step {}", "resume": "resumed at step {}"}
        for kind, at, step in (mark for mark in marks if mark[0] in told):
            message = f"{name}, in round {number} of {job}: {told[kind].format(step)}"
            event = "resumed" if kind == "resume" else kind
            self._tell(opened + at, event, message, job=job, number=number, device=name)
        device["latest_assignment"] = f"{job}-{number}-{name}"
        device["power_cuts"] += len(resumes)
        part["asked"] += 1
        part["counted"] += state == "delivered"
        reason = f"saving every {interval} steps costs least for how often it loses power"
        return {
            "id": device["latest_assignment"],
            "job": job,
            "round": number,
            "device": name,
            "attempt": 1,
            "state": state,
            "problem": "it missed the deadline" if state == "missed" else None,
            "chosen_because": "it is likely to be in on time",
            "counted_in": number if state == "delivered" else None,
            "assigned_at": opened,
            "moved_at": opened + age,
            "ended_at": None if state == "working" else opened + min(took, age),
            "plan": {"interval": interval, "reason": reason, "miss_probability": 1 / interval},
            "step": marks[-1][2] if marks else 0,
            "saved_step": max(saves, default=0),
            "bytes_up": UPDATE_BYTES * (len(saves) // 3 + (state == "delivered")),
            "bytes_down": UPDATE_BYTES,
            "rescued_steps": max(resumes, default=0),
            "marks": marks,
        }

    def _story(self, pace, interval, download):
        """The marks of a whole assignment, whatever the deadline."""
        chance, at, saved = self.chance, download, 0
        story = [("start", at, 0)]
        while saved < STEPS:
            if chance.random() < interval * pace / 500:
                lost = chance.randrange(interval)
                back = at + lost * pace + chance.uniform(15, 70)
                story.append(("cut", at + lost * pace, saved + lost))
                story += [("back", back, saved + lost), ("resume", at := back + 9, saved)]
            else:
                at, saved = at + interval * pace, saved + interval
                story.append(("checkpoint" if saved < STEPS else "trained", at, saved))
        return [(kind, round(offset, 2), step) for kind, offset, step in story]

    def _tell(self, at, kind, message, *, actor=None, job=None, number=None, device=None):
        about = {"actor": actor, "job": job, "round": number, "device": device}
        self.rows["events"].append({"at": at, "kind": kind, "message": message, **about})

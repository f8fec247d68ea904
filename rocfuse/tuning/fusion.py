"""Choosing between a graph of launches and a persistent kernel, by timing a whole model as each."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rocfuse.runtime.program import Program
from rocfuse.storage.records import Trial, TunedKernel
from rocfuse.tuning.measure import Session

DEFAULT, RIVAL = "graph", "persistent"


def choose_fusion(compiled: Callable[[str], Program], session: Session) -> dict[str, Any] | None:
    """Record both times, and give them as JSON data. None if the model has no launches to join."""
    usual, database, device = compiled(DEFAULT), session.database, session.examiner.name
    notes, launches = usual.manifest.explanation, len(usual.manifest.launches)
    key = replace(session.card, kernel=notes["tuning_key"])
    if not any(x.device == device for x in database.trials(key)):
        if launches < 2 or (rival := compiled(RIVAL)).manifest.persistent is None:
            return None
        summary = f"a whole model of {launches} launches"
        model = TunedKernel(key.kernel, notes["options"]["numerics"], False, summary, source="")
        for fusion, outcome in zip((DEFAULT, RIVAL), session.examiner.race(usual, rival)):
            database.record(model, Trial(key, device, fusion, **vars(outcome)), DEFAULT)
    database.prefer(key, device, DEFAULT)
    trials, entry = (x for x in database.trials(key) if x.device == device), database.entry(key)
    return {
        "chosen": entry.config if entry else DEFAULT,
        "seconds": {x.config: x.seconds if x.status == "passed" else None for x in trials},
    }

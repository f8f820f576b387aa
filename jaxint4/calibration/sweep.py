"""Solving all of a network's layers, with each finished part kept in a journal."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxint4.calibration.journal import Journal
from jaxint4.calibration.memory import release_freed
from jaxint4.calibration.networks.base import Network, Plan
from jaxint4.core.progress import Progress

_NO_JOURNAL = Journal(None)


class Swept(NamedTuple):
    """The solved network, each matrix's error and note, and the state after the last part."""

    network: Any
    records: dict[str, tuple[float, str | None]]
    state: Any


def sweep(
    teacher: Network,
    batches: Sequence[Any],
    plan: Plan,
    progress: Progress,
    journal: Journal = _NO_JOURNAL,
) -> Swept:
    count, state = journal.read("state") or (0, None)
    parts = [journal.read(f"part-{index}") for index in range(count)]
    parts = [] if None in parts else parts
    for part in teacher.sweep(batches, plan, [weights for weights, _ in parts], state, progress):
        records = {name: (one.error, one.note) for name, one in part.solutions.items()}
        parts.append((part.weights, records))
        journal.write(f"part-{len(parts) - 1}", parts[-1])
        journal.write("state", (len(parts), state := part.state))
        release_freed()
    weights, records = ({k: x for part in parts for k, x in part[i].items()} for i in range(2))
    return Swept(teacher.replace(weights), records, state)

"""The merge itself, for any network: solve for the adapted outputs, and then tune the scales."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from jaxint4.calibration.networks.base import Network, Plan
from jaxint4.calibration.recipes import Recipe
from jaxint4.calibration.sweep import Swept, sweep
from jaxint4.calibration.tuning import tune
from jaxint4.core.formats.format import Format
from jaxint4.core.progress import Progress, phases
from jaxint4.merging.overshoot import with_overshoot
from jaxint4.merging.report import MergeReport
from jaxint4.merging.weight import DAMPING, grids_of

_LEARNING_RATE = 5e-4


class Job(Protocol):
    """What differs between a language model and any other tree: its data, and how it is scored."""

    def batches(self, steps: int, progress: Progress) -> Sequence[Any]:
        """Returns the batches to validate on, to solve on, and to tune on."""

    def network(self, tree: Any) -> Network: ...

    def merged(self, swept: Swept) -> Any:
        """Returns the user's tree with these weights, and any remaining adapters merged."""

    def share_of_change(self, batches: Any) -> Callable[[Any], float]:
        """See `with_overshoot`."""

    def report(self, merged: Any) -> MergeReport | None: ...


def fit(
    tree: Any, job: Job, formats: Mapping[str, Format], steps: int, progress: Progress | None
) -> Any:
    """Returns the merged tree, in `formats` if there are any, and otherwise on its bases' grids."""
    writing, solving, tuning = phases(progress, 1, 2 if steps else 4, 2 if steps else 0)
    validation, solved_on, tuned_on = job.batches(steps, writing)
    # New grids need calibration's own damping.
    plan = Plan(formats, Recipe()) if formats else Plan(grids_of(tree), Recipe(damping=DAMPING))

    def solve(teacher: Any) -> Any:
        return job.merged(sweep(job.network(teacher), solved_on, plan, solving))

    merged = (
        solve(tree) if formats else with_overshoot(tree, solve, job.share_of_change(validation))
    )
    if not steps:
        return merged
    student, teacher = job.network(merged), job.network(tree)
    tuned = tune(student, teacher, tuned_on, _LEARNING_RATE, tuning)
    # Where the solver left next to nothing, Adam's steps only add noise.
    is_better = tuned.distance(teacher, validation) < student.distance(teacher, validation)
    return job.merged(Swept(tuned, {}, None)) if is_better else merged

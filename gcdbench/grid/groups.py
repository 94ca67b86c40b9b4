"""Decides which runs train together, and which arrays stay on the GPU. Neither choice changes any result."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

from gcdbench.engine.resources import USABLE_MEMORY, Resources, TrialSize
from gcdbench.engine.stage import Stage
from gcdbench.engine.stages.training import Training
from gcdbench.engine.train.loop import is_long
from gcdbench.engine.views.arrays import ArrayStage
from gcdbench.engine.views.sources import LiveSource
from gcdbench.grid import memory


@dataclass(frozen=True)
class Room:
    """What the trials of a grid have.

    Attributes:
        trials: The number that run at the same time.
        main: The bytes of main memory of each.
        card: The bytes of GPU memory of each, or 0 if they have no GPU or its size is unknown.
        on_gpu: Whether they train on a GPU.
    """

    trials: int
    main: int
    card: int
    on_gpu: bool

    @classmethod
    def of(cls, resources: Resources, size: TrialSize, *, in_parallel: bool) -> "Room":
        nodes = [replace(resources, nodes=[node], gpus_asked=resources.gpus) for node in resources.fitting]
        main = min(
            USABLE_MEMORY * own.nodes[0].memory / (max(1, own.trials_at_once(size)) if in_parallel else 1)
            for own in nodes
        )
        trials = resources.trials_at_once(size) if in_parallel else 1
        return cls(trials, int(main), resources.gpu_memory, resources.gpus > 0)

    def holds(self, group: Sequence[Training]) -> bool:
        """Whether a group fits. Its resized images count where they are small enough to be worth keeping."""
        images = memory.resized_bytes(group[0])
        on_the_card = images if images <= self.card / 4 else 0
        in_main_memory = images if not on_the_card and images <= self.main / 4 else 0
        fits_the_card = not self.card or memory.reserved_bytes(group) + on_the_card <= self.card
        return fits_the_card and memory.main_bytes(group, on_gpu=self.on_gpu) + in_main_memory <= self.main

    def spare_main(self, group: Sequence[Training]) -> int:
        """The bytes of main memory that a group leaves for its resized images."""
        return max(0, self.main - memory.main_bytes(group, on_gpu=self.on_gpu))

    def bytes_on_disk(self, groups: Sequence[Sequence[Training]]) -> int:
        """Forecasts the temporary files of the resized images that main memory cannot hold."""
        sizes = [
            size for group in groups if (size := memory.resized_bytes(group[0])) > self.spare_main(group)
        ]
        return sum(sorted(sizes)[-self.trials :])


def form_groups(trainings: Sequence[Training], room: Room, most: int | None) -> list[list[Training]]:
    """Divides the missing trainings into as few groups as fit the memory and keep every trial busy.

    Args:
        trainings: The trainings to be made.
        room: What the trials have.
        most: The limit on a group's size, if there is one.
    """
    missing = {each.key for each in trainings}
    families: defaultdict[Hashable, list[Training]] = defaultdict(list)
    for each in trainings:
        families[_batches_of(each), _generation(each, missing)].append(each)

    def fits(group: Sequence[Training]) -> bool:
        return len(group) == 1 or (len(group) <= (most or len(group)) and room.holds(group))

    counts = {
        key: next(number for number in count(1) if all(map(fits, _dealt(family, number))))
        for key, family in families.items()
    }
    while sum(counts.values()) < min(room.trials, len(trainings)):
        counts[max(counts, key=lambda key: len(families[key]) / counts[key])] += 1
    return [group for key, family in families.items() for group in _dealt(family, counts[key])]


def _dealt(family: Sequence[Training], groups: int) -> Iterable[list[Training]]:
    """Deals the runs out like cards, the largest first, so that the groups take about equally long."""
    by_size = sorted(family, key=memory.step_bytes, reverse=True) if groups > 1 else list(family)
    return (by_size[first::groups] for first in range(groups))


def _batches_of(training: Training) -> Hashable:
    """Is equal for the runs that are expected to pass the same batches through the same frozen blocks."""
    spec, data = training.spec, training.data
    if not (isinstance(training.source, LiveSource) and spec.trains) or "pixels" in spec.reads:
        return training.key
    draws = spec.seed, spec.training.batch_size, data.fingerprint, spec.component("method").sampling_weights
    return training.source.key(), draws, spec.training.precision, is_long(len(data.images), spec.training)


def _generation(training: Training, missing: set[str]) -> int:
    """Counts the missing trainings that must end, one after another, before this one starts."""
    parent = training.parent
    return 1 + _generation(parent, missing) if parent and parent.key in missing else 0


def arrays_on_the_card(readers: Iterable[tuple[Stage, Training]], room: Room) -> set[str]:
    """Returns the keys of the arrays that every reader can keep on the GPU, and that so need no file.

    Args:
        readers: The missing stages, each with a training whose step is at least as large as its own.
        room: What the trials have.
    """
    fitting: set[str] = set()
    needing_a_file: set[str] = set()
    for stage, training in readers:
        if not isinstance(stage, ArrayStage):
            arrays = {need.key: need.bytes_needed for need in stage.needs if isinstance(need, ArrayStage)}
            fits = sum(arrays.values()) + memory.reserved_bytes([training]) <= room.card
            (fitting if fits else needing_a_file).update(arrays)
    return fitting - needing_a_file

"""Gives a model its inputs. Live views pass the frozen blocks here, once for all the runs of a group."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from gcdbench.components.compiling import failure_in
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.prefix import Prefix
from gcdbench.engine import group, hardware
from gcdbench.engine.train.model import Model
from gcdbench.engine.views.pixels import Pick
from gcdbench.engine.views.sources import LiveSource, Source


class Feed:
    """Reads the batches of a run's model from its source."""

    def __init__(self, model: Model, source: Source) -> None:
        self.model, self.source = model, source
        self.compiles = False

    def read(self, picks: Sequence[Pick], when: group.When) -> Iterator[Inputs]:
        """Yields the inputs of each batch. `when` says how far the run has come."""
        source, model = self.source, self.model
        if not isinstance(source, LiveSource) or not self._shares_the_frozen_blocks:
            return source.read(picks)
        # The key is the batches' own content, so runs share only what each would have computed alone.
        views = tuple((rows.tobytes(), draws is None or draws.tobytes()) for rows, draws in picks)
        key = (self._source_key, model.precision, self.compiles, views)
        return group.share(when, key, self, lambda feeds: _through_the_frozen_blocks(feeds, picks))

    def compiling_failure(self) -> str:
        """Returns a message if a frozen or a trained block could not be compiled."""
        frozen = self._prefix.modules() if "_prefix" in vars(self) else ()
        return failure_in([*frozen, *self.model.encoder.modules()]) if self.compiles else ""

    @cached_property
    def _shares_the_frozen_blocks(self) -> bool:
        return not self.model.reads_pixels and self.model.encoder.prefix.is_as_pretrained

    @cached_property
    def _source_key(self) -> str:
        assert isinstance(self.source, LiveSource)
        return self.source.key()

    @cached_property
    def _prefix(self) -> Prefix:
        prefix = self.model.encoder.prefix
        return prefix.with_bf16_matrices() if self.model.precision == "bf16" else prefix


def _through_the_frozen_blocks(feeds: Sequence[Feed], picks: Sequence[Pick]) -> Iterator[list[Inputs]]:
    cuts = [feed.model.encoder.prefix.cut for feed in feeds]
    deepest = feeds[cuts.index(max(cuts))]
    for pick, inputs in zip(picks, deepest.source.read(picks), strict=True):
        pixels = inputs.pixels
        assert pixels is not None
        compiles = deepest.compiles and len(pick.rows) == len(picks[0].rows)  # a short last batch is rare
        with torch.no_grad(), hardware.autocast(deepest.model.precision):
            tokens = deepest._prefix.tokens_at(pixels, set(cuts), compiles=compiles)
        # A plugin gets copies, since it might change its inputs in place.
        yield [
            Inputs(tokens=tokens[cut])
            if feed.model.is_built_in
            else Inputs(pixels.clone(), tokens[cut].clone())
            for feed, cut in zip(feeds, cuts, strict=True)
        ]

"""One process's share of a stream: rows wait in a piece of bounded size, and then become sums."""

import copy
from dataclasses import replace

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.randomness import make_generator
from torchstein._support.ranks import Ranks
from torchstein.data.dependence import MOST_BLOCKS, Dependence, serial_dependence
from torchstein.data.fingerprints import row_fingerprint
from torchstein.data.history import History, longest
from torchstein.data.table import Data
from torchstein.goodness.dependent import without_jumps
from torchstein.goodness.diagnosis import rows_needed
from torchstein.goodness.tally import Accumulator, shape_for
from torchstein.model import Model, Versions, has_joint
from torchstein.sampling.imputation import impute

MOST_WAITING = 2**16
#: Sign flips need the copies only for a mean.
SIGN_VERSIONS = 4
#: A group's bucket is its number modulo this prime.
GROUP_BUCKETS = 61
PILOT_ROWS, PILOT_SWEEPS = 128, 32


class Stream:
    """Rows in their order, however they are cut into batches.

    The first piece decides how rows go into buckets: by group, by block, or at random.

    Attributes:
        sums: Those of the rows that no longer wait, once there are any.
        serial: The dependence of the first piece, if the buckets are blocks.
        block: The rows in each block, which doubles whenever the blocks run out.
        fingerprint: The ``row_fingerprint`` of the rows in ``sums``, as a number.
    """

    def __init__(
        self, model: Model, seed: int, ranks: Ranks, n_resamples: int, independent: bool | None
    ) -> None:
        self.model, self.ranks, self.n_resamples = model, ranks, n_resamples
        self.independent = independent
        self.generator = make_generator(seed, f"stream {ranks.rank}", model.device)
        self.n_rows = self.n_missing = self.n_waiting = self.fingerprint = self.block = 0
        self.room: Data | None = None
        self.grouped = False
        self.sums: Accumulator | None = None
        self.history: History | None = None
        self.serial: Dependence | None = None
        self.pilot_print = ""

    @property
    def waiting(self) -> Data | None:
        """The rows that are not yet in the sums."""
        return self.room.take(slice(self.n_waiting)) if self.room and self.n_waiting else None

    def add(self, data: Data) -> None:
        """Take the next rows."""
        if data.weights is not None:
            raise ValueError("a stream cannot have weights; test weighted rows as one table")
        grouped = data.groups is not None and not self.independent
        if self.n_rows and grouped != self.grouped:
            raise ValueError("some batches have groups, and others have none")
        self.grouped = grouped
        self.n_rows, self.n_missing = self.n_rows + len(data), self.n_missing + data.n_missing
        if not has_joint(self.model):
            # Batches of sentences differ in width, and nothing is gained by joining them.
            self._absorb(data, None)
            return
        room = self.room = self.room or self._room_for(data)
        while len(data):
            if self.n_waiting == len(room):
                self._absorb(room, None)
                self.n_waiting = 0
            size = min(len(data), len(room) - self.n_waiting)
            span = slice(self.n_waiting, self.n_waiting + size)
            room.codes[span] = data.codes[:size]
            if room.groups is not None and data.groups is not None:
                room.groups[span] = data.groups[:size]
            self.n_waiting, data = span.stop, data.take(slice(size, None))

    def finished(self, n_rows: int | None) -> "Stream":
        """A copy in which no row waits. ``n_rows`` is the total, if no rank has sums yet."""
        done = copy.copy(self)
        done.generator = Generator(self.generator.device).set_state(self.generator.get_state())
        done.history = copy.copy(self.history)
        if self.sums:
            done.sums = Accumulator(self.sums.model, self.sums.n_buckets, self.sums.n_versions)
            done.sums.merge(self.sums)
        if waiting := self.waiting:
            done._absorb(waiting, n_rows)
        done.n_waiting = 0
        return done

    def dependence(self) -> Dependence | None:
        """The longest serial dependence that the rows in ``sums`` have shown."""
        if self.grouped or self.independent or not self.history:
            return None
        one_piece = self.history.n_rows <= len(self.room or ())
        return self.serial if one_piece else longest(self.serial, self.history.dependence())

    def _room_for(self, data: Data) -> Data:
        size = min(MOST_WAITING, max(64, rows_per_piece(data.n_sites)))
        groups = data.codes.new_zeros(size, dtype=torch.long) if self.grouped else None
        codes = data.codes.new_zeros(size, data.n_sites)
        return replace(data, codes=codes, groups=groups, independent=False, notes=())

    def _absorb(self, data: Data, n_rows: int | None) -> None:
        model, codes = self.model, data.codes
        sums = self.sums = self.sums or self._start(codes, n_rows)
        self.fingerprint = (self.fingerprint + int(row_fingerprint(codes), 16)) % 2**64
        if data.n_missing:
            codes = impute(model, codes, self.generator)
        marks = torch.arange(sums.n_rows, sums.n_rows + len(codes), device=codes.device)
        buckets = None
        if self.grouped and data.groups is not None:
            marks = buckets = data.groups % GROUP_BUCKETS
        elif self.serial:
            while sums.n_rows + len(codes) > MOST_BLOCKS * self.block:
                pairs = torch.arange(MOST_BLOCKS, device=codes.device) // 2
                sums.regroup(pairs, MOST_BLOCKS, SIGN_VERSIONS)
                self.block *= 2
            buckets = marks // self.block
        sums.update(codes, self.generator, buckets, part=True)
        if has_joint(model):
            self.history = self.history or History(rows_needed(model), codes)
            self.history.update(codes, marks, self.generator)

    def _start(self, codes: Tensor, n_rows: int | None) -> Accumulator:
        model, pilot = self.model, None
        if not (self.grouped or self.independent) and has_joint(model):
            forced = None if self.independent is None else Dependence(1.0, 1.0)
            self.serial = serial_dependence(codes) or forced
        # Centres from the rows would differ among ranks, and tie together buckets that are flipped.
        if model.tabular() and (self.ranks.size > 1 or self.serial or self.grouped):
            pilot = shared_pilot(model)
            self.pilot_print = row_fingerprint(pilot.codes.flatten(0, 1))
        if self.serial:
            model, self.block = without_jumps(model), -(-len(codes) // MOST_BLOCKS)
        if self.serial or self.grouped:
            return Accumulator(model, MOST_BLOCKS, SIGN_VERSIONS, pilot)
        return Accumulator(model, *shape_for(model, n_rows, self.n_resamples), pilot)


def shared_pilot(model: Model) -> Versions:
    """Rows that every rank can draw for itself. They choose probes, so need not have mixed."""
    generator = make_generator(0, "pilot", model.device)
    codes = model.draw(PILOT_ROWS, generator)
    if codes is None:
        codes = model.initial_codes(PILOT_ROWS, generator)
        codes = model.advance(codes, 2 if model.costly else PILOT_SWEEPS, generator)
    return model.versions(codes, 3 if model.costly else 15, generator)

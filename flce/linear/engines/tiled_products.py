"""What the fused and cublas routes do differently: the three products, and the layout of E."""

import abc
from typing import NamedTuple

from flce.kernels.gemm.chunk import Chunk
from flce.kernels.gemm.exp_product import TileStatistics
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.input_product import SplitK
from flce.kernels.gemm.weight_product import SmoothingTerm
from flce.kernels.launch import Array, Steps
from flce.operands import Criterion, Parts, Transform


class Places(NamedTuple):
    """A chunk as the host knows it, for `Bound.among`."""

    chunk: Chunk
    places: range
    is_own_order: bool = False


class Logits(NamedTuple):
    """All that product 1 and its epilogue read, for one slice of one chunk."""

    rows: Places
    gathered: ChunkRows
    weight: Array  # whole
    classes: range
    transform: Transform
    criterion: Criterion


class TiledProducts(abc.ABC):
    """Each method returns steps. E is (class tiles, rows, TILE_COLUMNS), with any strides."""

    reads_count: bool  # on the device. Otherwise every row that is multiplied must be written

    def __init__(self, buffers: Parts, sms: int) -> None:
        self.buffers, self.sms = buffers, sms

    @abc.abstractmethod
    def laid_out(self, exps: Array, in_runs: bool) -> Array:
        """Give E its strides. `in_runs`, the E of some classes must be one run of memory."""

    @abc.abstractmethod
    def exponentiate(
        self, logits: Logits, statistics: TileStatistics, out: Array | None, sloped: bool
    ) -> Steps: ...

    @abc.abstractmethod
    def logit_gradient(self, logits: Logits, out: Array) -> Steps: ...

    @abc.abstractmethod
    def input_product(
        self, rows: Places, exps: Array, weight: Array, out: SplitK, add: bool
    ) -> Steps: ...

    @abc.abstractmethod
    def weight_product(
        self, rows: Places, exps: Array, out: Array, add: bool, smoothing: SmoothingTerm | None
    ) -> Steps: ...

    def finish_gradient(self, logits: Logits, statistics: TileStatistics, exps: Array) -> Steps:
        """Make the logit gradient of the slice just exponentiated, if its form is not "scaled"."""
        raise NotImplementedError

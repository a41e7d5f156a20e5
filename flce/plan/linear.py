"""Plan the passes of the cross-entropy and the scores of a linear head."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

from flce.integers import ceil_div, round_up
from flce.operands import GRADIENTS
from flce.plan import chunks, footprint, fp8
from flce.plan.budget import MIB, Choice, HeadPlanner, Timing
from flce.plan.buffers import Buffer
from flce.plan.costs import Costs
from flce.plan.cublas import CublasCosts
from flce.plan.fused import FusedCosts
from flce.plan.in_place import in_place
from flce.plan.passes import CACHED_PLANS, Pass
from flce.plan.placement import place
from flce.plan.results import Shapes, gradient_shapes, result_shapes
from flce.plan.routes import choose_route
from flce.plan.rowwise import plan_criterion
from flce.plan.search import Search, Stages, clipped
from flce.plan.spec import ALIGNMENT, Spec
from flce.plan.stages import Cut, Stage
from flce.plan.tiled import MOST_ROUNDED_SMOOTHING
from flce.plan.tiles import FP8_DEPTH
from flce.plan.unfused import UnfusedCosts

# By default, E is kept where it is a quarter of dW or less, or no larger than a sweep's block.
_KEPT_SHARE_OF_DW, _KEPT_BYTES = 4, 128 * MIB
# Unless a call is lean enough, a leaner schedule is its default if that is estimated to be as
# quick. Slices may cost more time, since they save most of the call's whole peak.
_LEAN_ENOUGH_BYTES, _IN_PLACE_BYTES = 96 * MIB, 64 * MIB
_IN_PLACE_SHARE_OF_USUAL = 6  # if that is more, since a wide head's copy of X alone is more
_IN_PLACE_AS_QUICK, _SLICES_AS_QUICK = 1.01, 1.05
MANY_TOKENS = 2**18
# Bounds on what PyTorch allocates around a pass: scalars, and a few numbers a token.
_SCALAR_BYTES, _BYTES_A_TOKEN = 4096, 32
_NUMBERS_A_PICK, _NUMBERS_OF_AN_OBJECTIVE, _NUMBERS_TO_COMPACT = 6, 16, 32


@functools.lru_cache(maxsize=CACHED_PLANS)
def plan_linear(spec: Spec) -> tuple[Pass]:
    """Return the pass of forward, or of backward if there is a grad_output."""
    return (LinearPlanner(spec).plan(),)


class LinearPlanner(HeadPlanner):
    def start(self) -> Pass:
        step, options = Pass(self.spec), self.options
        # A shard's place in memory must not send its rank down another route than the others.
        step.read_weight("linear_weight", options.compute_dtype, realign=bool(options.shards))
        weight = step.buffers["linear_weight"]
        step.route, step.reason = choose_route(self.spec.device, weight, options)
        dtype = step.layouts["input"].dtype
        can_align = weight.shape[1] * dtype.itemsize % ALIGNMENT == 0
        step.read_rows("input", dtype, realign=step.is_tiled and can_align)
        step.read_vector("linear_bias", options.compute_dtype if options.autocast else None)
        plan_criterion(step, options.vocab or len(weight))
        step.read_vector("temperatures", options.loss_dtype)
        if options.has_picks:
            step.read_picks("picks", torch.int64)
            step.scratch("target", torch.int64, step.tokens)  # each token's lead
            step.launches += 1
        return step

    def plan(self) -> Pass:
        if self.options.checkpoint == "forward":  # refuse now what its second run would
            again = dataclasses.replace(self.options, checkpoint="recompute")
            plan_linear(self.spec._replace(options=again))
        if self.first.asks_for_fp8:
            fp8.refuse_unserved(self.first, stores=self.timing(with_budget=False) == "stored")
        self.hold_fp8_to_the_budget(step := super().plan())
        return step

    @functools.cached_property
    def in_fp8(self) -> list[Choice]:
        """The choices in FP8 that pay, from the quickest to the leanest."""
        if not (self.first.asks_for_fp8 and self.first.tokens):
            return []
        stand_in = self.of_the_largest_shard()
        stages = fp8.paying_stages(stand_in.first, stand_in._usual("stored")[0])
        classes = self.costs(self.first).sizes.classes
        return [Choice("stored", [clipped(stage, 0, classes)]) for stage in stages]

    def hold_fp8_to_the_budget(self, step: Pass) -> None:
        if self.in_fp8 and not step.in_fp8 and self.options.has_budget:
            stand_in = self.of_the_largest_shard()
            least = min(footprint.scratch_bytes(stand_in.build(x)) for x in stand_in.in_fp8)
            raise fp8.refusal(f"it needs a max_scratch of {least} bytes ({least / MIB:.1f} MiB)")

    def costs(self, step: Pass) -> Costs:
        if not step.is_tiled:
            return UnfusedCosts(step)
        return FusedCosts(step) if step.route == "fused" else CublasCosts(step)

    @property
    def _is_set(self) -> bool:
        """Whether an option leaves only the usual schedules."""
        options = self.options
        return bool(options.chunk_size or options.recompute or sweeps_in_forward(self.first))

    @property
    def _may_keep(self) -> bool:
        """Whether product 3 may wait for the E of all tokens, in forward or in backward."""
        cannot = self._is_set or self.options.accum_dtype or self.first.route == "compile"
        return self.spec.wanted[1] and not (cannot or self.options.has_picks)

    def by_rule(self, timing: Timing) -> Iterator[Choice]:
        options, (tokens, hidden, vocab) = self.options, self.costs(self.first).sizes
        yield from self.in_fp8
        # Forward cannot know a float16 loss scale, and a traced call's results cannot follow N.
        waits = timing != "sweep" and not options.traced and options.compute_dtype != torch.float16
        if self._may_keep and waits:
            logits = tokens * (options.largest_shard or vocab)
            is_small = logits * options.compute_dtype.itemsize <= _KEPT_BYTES
            if timing == "stored":
                rows = round_up(tokens, self.costs(self.first).least_tokens)
                pays = rows * _KEPT_SHARE_OF_DW <= hidden
            else:
                pays = is_small or options.has_budget
            if pays:
                yield Choice("kept", self._usual("kept"))
        yield Choice(timing, self._usual(timing))

    def _usual(self, timing: Timing) -> Stages:
        step, costs, (with_input, with_weight, with_bias) = (
            self.first,
            self.costs(self.first),
            self.spec.wanted,
        )
        classes = range(costs.sizes.classes)
        trained = classes if with_weight or with_bias else range(0)
        if timing == "sweep":
            block = chunks.sweep_block(costs.sizes, step.route, self.options)
            sweep = Stage("sweep", *block, classes, trained, with_input)
            return [costs.quickest(sweep)]
        if timing == "stored" and sweeps_in_forward(self.first):
            return self._usual("loss") + self._usual("sweep")
        if timing == "loss":
            trained, with_input = range(0), False
        block = chunks.forward_block(
            costs.sizes, step.route, step.planned_device, not step.is_tiled or with_input,
            self._stored_dtype() if timing == "stored" and with_weight else None, self.options,
        )  # fmt: skip
        stage = Stage("softmax", *block, classes, trained, with_input, keeps=timing == "kept")
        return [costs.quickest(stage)]

    def _stored_dtype(self) -> torch.dtype:
        shapes = result_shapes(self.first.layouts, self.spec.wanted, self.options, stores=True)
        return shapes["grad_weight"][1]

    def default(self) -> Pass:
        usual = super().default()
        may_be_leaner = usual.route == "fused" and usual.schedule == "stored"
        if not may_be_leaner or self.options.shards or usual.in_fp8:
            return usual
        if (scratch := footprint.scratch_bytes(usual)) <= _LEAN_ENOUGH_BYTES:
            return usual
        if self._may_keep:
            budget = max(_IN_PLACE_BYTES, scratch // _IN_PLACE_SHARE_OF_USUAL)
            search, as_quick = Search(self.costs(self.first), budget), _IN_PLACE_AS_QUICK
            stages = search.quickest(in_place(search, self.spec.wanted[0], whole=True))
        elif self._may_slice:
            search, as_quick = Search(self.costs(self.first), _LEAN_ENOUGH_BYTES), _SLICES_AS_QUICK
            stages = search.quickest(search.with_softmax(True))
        else:
            return usual
        lean = usual if stages is None else self.build(Choice("stored", stages, True))
        return lean if lean.seconds <= as_quick * usual.seconds else usual

    @property
    def _may_slice(self) -> bool:
        """Only a head that many tokens would slice, so that a first call knows what to compile."""
        if any(self.spec.wanted[1:]) or self._is_set:
            return False
        many = self.spec.with_tokens(MANY_TOKENS)
        return self.spec == many or plan_linear(many)[0].stages[0].stage.is_sliced

    def searched(self, timing: Timing, search: Search) -> Iterator[Stages]:
        with_input = self.spec.wanted[0]
        if timing == "loss":
            yield from search.loss_only()
        elif timing == "sweep":
            yield from search.sweeps(with_input)
        else:
            if not sweeps_in_forward(self.first):
                yield from search.with_softmax(with_input)
            may_need_sweep = sweeps_in_forward(self.first) or not search.costs.can_slice(with_input)
            if may_need_sweep and (loss := search.quickest(search.loss_only())):
                yield from (loss + sweeps for sweeps in search.sweeps(with_input))
            if self._may_keep and not self.options.shards and not search.quick:
                yield from in_place(search, with_input)

    def build(self, choice: Choice) -> Pass:
        step, (timing, stages, _) = self.start(), choice
        step.schedule, wanted, options = timing, self.spec.wanted, self.options
        shapes = result_shapes(step.layouts, wanted, options, stores=timing != "loss")
        if timing == "sweep":
            step.read_grad_output()
            step.read_saved("softmax", 3)
            if "score_factors" in step.layouts:
                step.read_saved("score_factors", 2)
            step.read_picks("picked", options.loss_dtype)
            step.read_picks("pick_gradient", options.loss_dtype)
        else:
            step.make_results(shapes)
            step.launches += options.has_picks and timing == "loss"
        if options.objective:  # for it to fill
            step.scratch("grad_output", options.loss_dtype, step.tokens)
            step.scratch("score_factors", options.loss_dtype, step.tokens, 2)
            if options.has_picks:
                step.scratch("pick_gradient", options.loss_dtype, step.tokens, step.picks_a_token)
        elif timing in ("stored", "kept"):
            scalar = step.buffers["scale"]
            if "unit" in shapes:
                scalar = step.scratch("lifted", options.loss_dtype)
                step.launches += 1
            step.buffers["grad_output"] = scalar.recast(scalar.dtype, (step.tokens,), (0,))
        plan_excess_error(step, in_fp8=bool(stages) and stages[0].in_fp8)
        made = GRADIENTS[:1] if timing == "kept" else GRADIENTS
        plan_gradients(step, {name: shapes[name] for name in made if name in shapes}, choice)
        lay_out = step.keep if timing == "kept" else step.scratch
        if step.is_tiled or step.compacts:
            lay_out("order", torch.int64, step.tokens)
        if step.is_tiled:
            lay_out("counted_tokens", torch.int32)
            step.launches += 1
            if "pick_gradient" in step.buffers:
                step.scratch("sorted_picks", torch.int64, step.tokens, step.picks_a_token)
                step.launches += 1
            if timing == "kept" and (weights := step.buffers.get("smoothing_weight")) is not None:
                step.keep("smoothing_weight", weights.dtype, *weights.shape)
        allow_for_pytorch(step)
        if stages:
            place(step, fp8.Fp8Costs(step) if stages[0].in_fp8 else self.costs(step), stages)
        if timing == "kept":
            step.later = self._weights_pass(step)
        return step

    def _weights_pass(self, forward: Pass) -> Pass:
        """Plan the backward of a pass that keeps E. It reads no operand."""
        step, costs = Pass(self.spec), self.costs(forward)
        step.route, step.reason, step.schedule = forward.route, forward.reason, "weights"
        step.buffers = {name: x for name, x in forward.buffers.items() if x.owner == "kept"}
        stride, wide = int(self.options.reduction == "none"), self.options.loss_dtype
        step.buffers["grad_output"] = Buffer("grad_output", wide, (step.tokens,), (stride,))
        classes = range(costs.sizes.classes)
        stages = [Stage("weights", step.tokens, 0, classes, classes, cuts=(Cut(classes),))]
        gradients = gradient_shapes(step.layouts, (False, *self.spec.wanted[1:]))
        plan_gradients(step, gradients, Choice("kept", stages))
        allow_for_pytorch(step)
        return place(step, costs, stages)


def sweeps_in_forward(step: Pass) -> bool:
    """The fused forward rounds p, then subtracts the smoothing. Too much would cancel p."""
    return step.route == "fused" and step.options.label_smoothing > MOST_ROUNDED_SMOOTHING


def plan_excess_error(step: Pass, in_fp8: bool) -> None:
    """Lay out a term for each token, and one for each strip of classes that is rounded to FP8."""
    strips = in_fp8 * ceil_div(len(step.buffers["linear_weight"]), FP8_DEPTH)
    if step.options.objective and step.route != "fused":  # the host reads it after the pass
        step.output("excess_error", (step.tokens,), torch.float32)
    elif step.options.objective or in_fp8:
        step.scratch("excess_error", torch.float32, step.tokens + strips)


def plan_gradients(step: Pass, gradients: Shapes, choice: Choice) -> None:
    options = step.options
    for name, (shape, dtype) in gradients.items():
        summed_in = None
        if name == "grad_bias":
            summed_in = torch.promote_types(dtype, torch.float32)
        elif name == "grad_weight" and not choice.is_searched:
            stage = choice.stages[-1]  # FP8 adds a chunk's tail and its large terms in turn
            roundings = ceil_div(step.tokens, stage.tokens) * (1 + stage.in_fp8)
            summed_in = chunks.weight_sum_dtype(dtype, roundings, options)
        elif name == "grad_input" and options.shards:
            summed_in = options.loss_dtype  # the shards' parts can nearly cancel
        step.output(name, shape, dtype, summed_in)


def allow_for_pytorch(step: Pass) -> None:
    """A budget must also hold what is allocated around the stages."""
    options, is_portable = step.options, step.route not in ("fused", "cublas")
    has_vectors = (
        is_portable
        or step.spec.device.kind == "cpu"
        or "unit" in step.outputs
        or options.shards > 0
        or step.compacts
        or (options.reduction == "none" and any(step.spec.wanted))
    )
    step.temporary_bytes = _SCALAR_BYTES + has_vectors * _BYTES_A_TOKEN * step.tokens
    numbers = step.picks_a_token * _NUMBERS_A_PICK + options.objective * _NUMBERS_OF_AN_OBJECTIVE
    if step.compacts and not step.is_tiled:
        numbers += _NUMBERS_TO_COMPACT + step.picks_a_token * _NUMBERS_A_PICK
    step.temporary_bytes += numbers * options.loss_dtype.itemsize * step.tokens
    if is_portable and (weights := step.buffers.get("smoothing_weight")) is not None:
        step.temporary_bytes += 3 * weights.nbytes

"""What only scores need of a tiled stage: K targets a token, and an objective in each chunk."""

from flce.kernels.gemm.chunk import Chunk, TokenOrder, order_tokens
from flce.kernels.gemm.picks import pick_logprobs
from flce.kernels.gemm.weigh_exps import weigh_exps
from flce.kernels.launch import Call, Steps
from flce.linear import shards
from flce.linear.engines.tiled import Chunks
from flce.linear.engines.tiled_products import Places
from flce.operands import OBJECTIVE, Criterion, Exchange, Head, Picks, Transform
from flce.plan.passes import Pass
from flce.plan.tiled import takes_log_of_rounded


def picking(step: Pass, tokens: range) -> Steps:
    """List what makes the log-probabilities of K targets, once these tokens' softmax is known."""
    buffers, options = step.buffers, step.options
    if (picks := Picks.of(buffers)) is None:
        return []
    launch = pick_logprobs(
        picks, tokens, Head.of(buffers), options.first_class, Transform.of_head(buffers, options),
        Criterion.of(buffers, options), buffers["softmax"],
    )  # fmt: skip
    own = picks.logprobs[tokens.start : tokens.stop]
    return [launch, Call(shards.add_up, (own, options))] if options.shards else [launch]


class ObjectiveChunks(Chunks):
    """An objective takes neighbouring tokens, so each chunk puts its own counted ones first."""

    def _places(self, places: range) -> Places:
        order = TokenOrder(self.buffers["chunk_order"], self.buffers["chunk_counted"])
        self.steps.append(order_tokens(self.criterion, None, order, places, self.vocab))
        return Places(Chunk(order, 0, len(places)), places, is_own_order=True)

    def finish_softmax(self, classes: range) -> None:
        super().finish_softmax(classes)
        buffers = self.buffers
        self.steps += picking(self.step, self.rows.places)
        self.steps.append(Call(OBJECTIVE, (self.rows.places, Exchange.of(buffers))))
        excess_error = buffers["excess_error"] if takes_log_of_rounded(self.step) else None
        self.steps.append(
            weigh_exps(
                self.chunk, self.gathered, self.statistics, buffers["softmax"],
                buffers["grad_output"], self.transform, self.criterion, self._exps(classes),
                buffers.get("rounding"), buffers["row_scale"], excess_error,
                unscaled="picks" in buffers,
            )
        )  # fmt: skip
        self._mend_picks(classes)

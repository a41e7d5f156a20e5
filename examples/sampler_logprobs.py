"""Score sampled tokens under the distribution that a top-k and top-p sampler drew them from.

RL compares the trainer's log-probabilities with the sampler's. Those of the whole softmax are too
low, since the sampler has cut off the tail and rescaled the rest.
"""

from torch import Tensor

import flce


def sampler_logprobs(
    hidden: Tensor,  # (..., H)
    head: Tensor,
    tokens: Tensor,  # (...)
    top_k: int,
    top_p: float = 1.0,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return each token's log-probability, and whether this model could sample it at all.

    A token that it could not, such as padding, gets 0 and no gradient. Mask those in the loss.
    """
    logprobs, classes = flce.linear_topk(hidden, head, top_k, temperature=temperature)
    probabilities = logprobs.detach().softmax(-1)
    is_kept = probabilities.cumsum(-1) - probabilities < top_p
    logprobs = logprobs.masked_fill(~is_kept, -float("inf")).log_softmax(-1)
    is_token = is_kept & (classes == tokens[..., None])
    return logprobs.where(is_token, 0).sum(-1), is_token.any(-1)

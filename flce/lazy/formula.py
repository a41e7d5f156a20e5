"""The values of a lazy tensor, as a formula of a head's operands."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flce.lazy.head import Head
from flce.lazy.rows import Rows


class Form(enum.Enum):
    """The function of a token's logits that the tensor holds."""

    LOGITS = "logits"
    LOG_PROBS = "log_softmax"
    PROBS = "softmax"
    # The two ways to write an entropy:
    PROBS_TIMES_LOG_PROBS = "softmax times log_softmax"
    PROBS_TIMES_LOGITS = "softmax times the logits"


class Formula(NamedTuple):
    """`gain * form(head)[rows]`, with the classes along `axis`. A view only changes the rows."""

    head: Head
    rows: Rows
    axis: int
    form: Form = Form.LOGITS
    gain: float = 1.0  # always 1 for logits, whose terms have factors
    is_piece: bool = False  # it comes from a split, so the other rows are likely to follow

    @property
    def shape(self) -> torch.Size:
        tokens = self.rows.shape
        return torch.Size((*tokens[: self.axis], self.head.classes, *tokens[self.axis :]))

    def detach(self) -> "Formula":
        return self._replace(head=self.head.aliased(Tensor.detach))

    def on_rows(self, change: Callable[[Tensor], Tensor], axis: int) -> "Formula":
        """Apply a view to the rows, which get a dimension of size 1 for the classes."""
        rows = self.rows.changed(lambda rows: change(rows.unsqueeze(self.axis)).squeeze(axis))
        return self._replace(rows=rows, axis=axis)

    def compact(self) -> "Formula":
        """Return the same values, from a head that has only these tokens, in this order."""
        if self.rows.span == slice(0, self.head.tokens):
            return self
        rows = Rows.first(self.rows.shape, self.head.device)
        return self._replace(head=self.head.on_tokens(self.rows.take), rows=rows, is_piece=False)

    def compute(self, dtype: torch.dtype) -> Tensor:
        values = logits = self.head.on_tokens(self.rows.take).compute().to(dtype)
        with self.head.without_autocast():
            if self.form in (Form.LOG_PROBS, Form.PROBS_TIMES_LOG_PROBS):
                values = logits.log_softmax(1)
            if self.form is Form.PROBS:
                values = logits.softmax(1)
            elif self.form in (Form.PROBS_TIMES_LOG_PROBS, Form.PROBS_TIMES_LOGITS):
                values = logits.softmax(1) * values
        values = values if self.gain == 1 else values * self.gain
        return values.view(*self.rows.shape, self.head.classes).movedim(-1, self.axis)

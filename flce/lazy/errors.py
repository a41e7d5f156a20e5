"""The exceptions of lazy logits."""


class FusionError(RuntimeError):
    """Lazy logits cannot give the right result, or `strict=True` forbids computing them."""


class NeedsValues(Exception):
    """A formula cannot express this operation. The message describes it, or is empty."""

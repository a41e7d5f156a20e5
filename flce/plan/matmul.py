"""How PyTorch's matrix product is given a block of logits, and what it then holds."""

ALIGNED_CLASSES = 64  # cuBLAS is several times slower on an odd size or stride
_WIDENED_CLASSES = 4096  # rows of W that are held in float32 at once


def product_classes(width: int, widens: bool) -> int:
    """Return how many classes of a block one call takes."""
    return _WIDENED_CLASSES if widens else width - width % ALIGNED_CLASSES or width


def widened_bytes(rows: int, hidden: int, classes: int) -> int:
    """Return what a product holds where the device needs its operands in float32."""
    classes = min(classes, _WIDENED_CLASSES)
    return 4 * ((rows + classes) * hidden + rows * classes) + 8 * max(rows, classes) * hidden

"""Integer rounding for shapes. Triton's own helpers are slow, and Triton may be missing."""

MIB = 2**20


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def even_size(total: int, size: int, multiple: int) -> int:
    """Return the size that splits `total` into as many parts as `size` does, but evenly."""
    return round_up(ceil_div(total, ceil_div(total, size)), multiple)


def split(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]

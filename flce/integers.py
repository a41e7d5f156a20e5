"""Integer rounding for shapes. Triton's own helpers are slow, and Triton may be missing."""


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()

"""Rounding of compile-time sizes and counts."""


def ceil_divide(size: int, divisor: int) -> int:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_divide(size, multiple) * multiple


def next_power_of_two(size: int) -> int:
    """Returns the least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def floor_power_of_two(size: int) -> int:
    """Returns the greatest power of two that is at most `size`, or else 1."""
    return 1 << max(size, 1).bit_length() - 1


def largest_power_of_two_divisor(size: int) -> int:
    """Returns the greatest power of two that divides `size`."""
    return size & -size


def clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)

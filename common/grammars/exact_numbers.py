"""Regular expressions for JSON numbers of any precision. llguidance converts a schema's numbers to float64."""

from decimal import Decimal

_MAX_EXACT_INTEGER = 2**53 - 1
# Within these limits, llguidance parses and prints a decimal fraction without changing a digit.
_MAX_EXACT_DIGITS = 15
_MIN_EXACT_EXPONENT = -22
_MAX_DIGITS = 400  # covers the range of float64
_INTEGER = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"


def is_exact_in_llguidance(value: object) -> bool:
    """Returns whether llguidance preserves all numbers in a JSON value."""
    if isinstance(value, list | dict):
        return all(map(is_exact_in_llguidance, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, int | Decimal):
        return True
    if not -_MAX_EXACT_INTEGER <= value <= _MAX_EXACT_INTEGER:
        return False
    _, digits, exponent = Decimal(value).as_tuple()
    return isinstance(value, int) or (len(digits) <= _MAX_EXACT_DIGITS and int(exponent) >= _MIN_EXACT_EXPONENT)


def is_supported_divisor(divisor: Decimal | int) -> bool:
    """llguidance multiplies a `multipleOf` by 10 in float64 until it is whole, and stores the result in 32 bits."""
    if not is_exact_in_llguidance(divisor):
        return False
    scaled, exponent = abs(float(divisor)), 0
    while not scaled.is_integer():
        scaled, exponent = scaled * 10, exponent + 1
    return scaled < 2**32 and int(scaled) == abs(divisor) * 10**exponent


def parse_decimal(text: str) -> Decimal | int:
    """Parses a JSON number that has a fraction or an exponent. Large whole numbers such as 1e15 become `int`s."""
    value = Decimal(text)
    if _MAX_EXACT_DIGITS - 1 <= value.adjusted() <= _MAX_EXACT_DIGITS and value == int(value):
        return int(value)
    return value


def format_number(value: Decimal | int) -> str:
    """Returns the number in positional notation, without trailing zeros in the fraction."""
    number = Decimal(value)
    if number.adjusted() >= _MAX_DIGITS or int(number.as_tuple().exponent) < -_MAX_DIGITS:
        raise ValueError(f"the number {number:.6g} has more than {_MAX_DIGITS} digits before or after the point")
    text = f"{number:f}"
    return text.rstrip("0").removesuffix(".") if "." in text else text


def build_number_regex(is_integer: bool) -> str:
    """Matches positional notation, except for negative zero."""
    if is_integer:
        return "0|-?[1-9][0-9]*"
    return rf"{_INTEGER}{_FRACTION}|-([1-9][0-9]*{_FRACTION}|0\.0*[1-9][0-9]*)"


def build_bound_regex(keyword: str, bound: Decimal | int) -> str:
    """Of the numbers that `build_number_regex` matches, matches those that satisfy a keyword such as `minimum`."""
    is_lower_bound = keyword.lower().endswith("minimum")
    sign = "-" if bound < 0 else ""
    whole, _, fraction = format_number(bound).removeprefix("-").partition(".")
    if is_lower_bound == bool(sign):  # the range includes smaller magnitudes, and all numbers of the other sign
        options = [sign + option for option in _list_smaller_magnitudes(whole, fraction)]
        options.append("[0-9][0-9.]*" if sign else "-[0-9.]+")
    else:
        options = [sign + option for option in _list_larger_magnitudes(whole, fraction)]
    if not keyword.startswith("exclusive"):
        options.append(sign + whole + (rf"\.{fraction}0*" if fraction else r"(\.0+)?"))
    return "|".join(options)


def _list_larger_magnitudes(whole: str, fraction: str) -> list[str]:
    options = [f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for index, digit in enumerate(map(int, whole)):
        if digit < 9:
            options.append(f"{whole[:index]}[{digit + 1}-9][0-9]{{{len(whole) - index - 1}}}{_FRACTION}")
    for index, digit in enumerate(map(int, fraction)):
        if digit < 9:
            options.append(rf"{whole}\.{fraction[:index]}[{digit + 1}-9][0-9]*")
    return options


def _list_smaller_magnitudes(whole: str, fraction: str) -> list[str]:
    options = [f"[0-9]{{1,{len(whole) - 1}}}{_FRACTION}"] if len(whole) > 1 else []
    for index, digit in enumerate(map(int, whole)):
        if digit:
            options.append(f"{whole[:index]}[0-{digit - 1}][0-9]{{{len(whole) - index - 1}}}{_FRACTION}")
    for index, digit in enumerate(map(int, fraction)):
        options.append(rf"{whole}\.{fraction[:index]}" if index else whole)  # a proper prefix of the bound
        if digit:
            options.append(rf"{whole}\.{fraction[:index]}[0-{digit - 1}][0-9]*")
    return options

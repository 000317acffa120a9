"""Regular expressions for string formats that llguidance lacks, or in which it accepts invalid values."""

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"


def _join_ipv6_groups(min_count: int, max_count: int) -> str:
    if not max_count:
        return ""
    groups = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(min_count - 1, 0)},{max_count - 1}}})"
    return groups if min_count else f"{groups}?"


_COMPRESSED_IPV6 = [f"{_join_ipv6_groups(count, count)}::{_join_ipv6_groups(0, 7 - count)}" for count in range(8)]
_IPV6 = f"({'|'.join([_join_ipv6_groups(8, 8), *_COMPRESSED_IPV6])})"
_IPV4_INTERFACE = f"{_IPV4}/(3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"

# Year 0000 and second 60 are excluded, because date parsers reject them.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_HOUR_AND_MINUTE})"
_BASE64 = "({0}{{4}})*({0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?"

_FULL_MATCH_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
    "ipv4": _IPV4,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
    "json-pointer": "(/([^~/]|~[01])*)*",
}
FORMAT_PATTERNS = {name: f"^({pattern})$" for name, pattern in _FULL_MATCH_PATTERNS.items()}
LLGUIDANCE_FORMATS = {"duration", "email", "hostname", "ipv6", "uri"}
# Any string has the syntax of these formats.
UNCONSTRAINED_FORMATS = {"binary", "password", "path", "file-path", "directory-path"}

_DURATION_TIME = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
# llguidance has no lookaround. These replace the patterns with lookaround that zod and Pydantic emit.
PATTERN_REPLACEMENTS = {
    # zod: iso.duration()
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": {
        "pattern": rf"^P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_DURATION_TIME})?|{_DURATION_TIME})$"
    },
    # zod: hostname()
    r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
    r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$": {"format": "hostname", "maxLength": 253},
    # zod: email(), in earlier 4.x releases
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": {
        "pattern": r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    },
    # Pydantic 2.12: Decimal
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": {"pattern": r"^[+-]?(\d+\.?\d*|\.\d+)$"},
}

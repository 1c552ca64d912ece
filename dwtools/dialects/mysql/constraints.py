"""Reading the errors with which MariaDB and MySQL refuse a row."""

from collections.abc import Collection

from dwtools.dialects.refusal import Refusal, Rule, bad_value, first_group

# Each number has its rule, and a pattern for the name in its message. Of these, only 1062 and 1586 quote a value.
_CODES: dict[int, tuple[Rule, str]] = {
    **dict.fromkeys((1062, 1586), ("UNIQUE", r" for key '([^']*)'\Z")),
    **dict.fromkeys((1216, 1217, 1451, 1452), ("FOREIGN KEY", r"CONSTRAINT `([^`]*)`")),
    **dict.fromkeys((1048, 1364), ("NOT NULL", r"'([^']*)'")),
    **dict.fromkeys((3819, 4025), ("CHECK", r"[`']([^`']*)[`']")),
}
_SIGNAL = 1644
_BAD_VALUES = (1264, 1265, 1292, 1366, 1406, 3140)


def parse_refusal(error: BaseException, columns: Collection[str]) -> Refusal | None:
    if len(error.args) < 2:
        return None
    code = error.args[0]
    message = str(error.args[1])
    # A trigger may signal any number, but the server's own errors have none of these states.
    if code == _SIGNAL or str(getattr(error, "sqlstate", None)).startswith("45"):
        return Refusal("trigger")
    if code in _BAD_VALUES:
        return bad_value(first_group(r"[`']([^`']*)[`'] at row \d+\Z", message), columns)
    if code not in _CODES:
        return None
    rule, pattern = _CODES[code]
    return Refusal(rule, first_group(pattern, message))

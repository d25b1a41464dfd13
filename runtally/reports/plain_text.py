"""Text for a terminal. What users and models wrote can neither move the cursor nor fake a row."""

from collections.abc import Container, Sequence

_UNSAFE = (*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _UNSAFE if chr(code) not in "\n\t"}
_WIDEST_PADDING = 48


def printable(text: str) -> str:
    """Spells out control characters, other than newlines and tabs."""
    return text if text.isprintable() else text.replace("\r\n", "\n").translate(_ESCAPES)


def one_line(text: str, limit: int | None = None) -> str:
    line = text if text.isprintable() else " ".join(printable(text).split())
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> list[str]:
    """Lays rows out in columns. The columns numbered in `right` are flush right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [min(_WIDEST_PADDING, max(map(len, column))) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]

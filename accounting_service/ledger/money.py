"""Money is a whole number of attodollars (10^-18 USD), so that sums are exact at any size."""

from decimal import Context, Decimal, InvalidOperation

DECIMALS = 18
DOLLAR: int = 10**DECIMALS
MAX_USD = 10**12

_WIDE = Context(prec=60)


def from_usd(usd: Decimal) -> int:
    return round(usd.scaleb(DECIMALS, _WIDE))


def parse_usd(text: str) -> int | None:
    """The amount that `text` spells, or None unless it is a decimal from 0 to MAX_USD."""
    try:
        usd = Decimal(text)
    except InvalidOperation:
        return None
    return from_usd(usd) if usd.is_finite() and 0 <= usd <= MAX_USD else None


def format_usd(amount: int) -> str:
    """A plain decimal without trailing zeros, such as "0.00045"."""
    dollars, fraction = divmod(amount, DOLLAR)
    return f"{dollars}.{fraction:0{DECIMALS}}".rstrip("0").rstrip(".")

"""What reading a provider's stream yields, and how it reaches the attempt."""

from collections.abc import Iterable

from msgspec import Struct

from executor_service.graph.model import Attempt
from runtally_api.accounting.v1.events_pb2 import Usage
from service_kit.environment import redact
from service_kit.masking import mask

_LONGEST_ACTIVITY = 120
_LONGEST_TOOL_TEXT = 20_000


class Short(Struct, frozen=True):
    """Something may have been spent and not reported."""

    reason: str


class Session(Struct, frozen=True):
    session_id: str


class Progress(Struct, frozen=True):
    activity: str = ""


class Transcript(Struct, frozen=True):
    text: str


News = Usage | Short | Session | Progress | Transcript

NO_USAGE = Short("a response came without usage")


def web_search_fee(model: str) -> Usage:
    """Searches are charged by the piece. This adds no tokens, and marks the cost as short."""
    return Usage(
        model=model, input_tokens=0, output_tokens=0, response_id="web search", other_fees=True
    )


def said(text: str) -> list[News]:
    return [Transcript(f"{text}\n"), Progress(_one_line(text))] if text.strip() else []


def tool_called(name: str, arguments: str) -> list[News]:
    call = f"{name}: {arguments}"
    return [Transcript(f"> {_clipped(call)}\n"), Progress(_one_line(call))]


def tool_answered(text: str) -> list[News]:
    lines = _clipped(text).splitlines()
    return [Transcript("".join(f"  {line}\n" for line in lines)), Progress()]


def retrying(reason: str, plan: str) -> list[News]:
    """The program is about to send a request again."""
    reason = redact(reason)
    return [notice(f"{reason}; {plan}"), Progress(_one_line(f"{plan}: {reason}"))]


def notice(text: str) -> Transcript:
    return Transcript(f"[{redact(text)}]\n")


def publish(attempt: Attempt, news: Iterable[News]) -> None:
    for item in news:
        match item:
            case Usage():
                attempt.report(item)
            case Short(reason):
                attempt.mark_short()
                attempt.log(notice(f"usage is a lower bound: {reason}").text)
            case Session(session_id):
                attempt.set_session(session_id)
            case Progress(activity):
                attempt.progress(well_formed(activity))
            case Transcript(text):
                attempt.log(well_formed(text))


def well_formed(text: str) -> str:
    """JSON can carry half a surrogate pair, which no file or event can."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _one_line(text: str) -> str:
    return " ".join(mask(text)[: 4 * _LONGEST_ACTIVITY].split())[:_LONGEST_ACTIVITY]


def _clipped(text: str) -> str:
    # First, because half a secret would no longer be recognised.
    text = mask(text)
    excess = len(text) - _LONGEST_TOOL_TEXT
    return f"{text[:_LONGEST_TOOL_TEXT]}\n[{excess} more characters]" if excess > 0 else text

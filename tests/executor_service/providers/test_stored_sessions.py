"""Removing the sessions that the real programs have stored."""

import asyncio
from pathlib import Path

import pytest

from executor_service.graph.outcomes import Completed
from executor_service.providers.stored_sessions import remove_sessions
from tests.support.calls import AGENTS, directive


def transcripts_with(home, text):
    return [path for path in Path(home).rglob("*.jsonl") if text in path.read_text()]


@pytest.mark.parametrize("provider", AGENTS)
async def test_named_sessions_go_with_their_forks_and_subagents(provider, ask, scrubbed_env):
    home = scrubbed_env["HOME"]
    first = await ask(provider, directive(tag="swordfish", subagent=1), model="")
    fork = await ask(provider, directive(), session_id=first.session_id, fork_session=True)
    await ask(provider, directive(say="marzipan"))
    assert len(transcripts_with(home, "swordfish")) >= 2

    ids = [first.session_id, fork.session_id, "*", "..", ""]
    freed = await asyncio.to_thread(remove_sessions, ids)

    assert freed > 0 and not transcripts_with(home, "swordfish")
    assert not [path for path in Path(home).rglob(f"*{fork.session_id}*") if path.suffix != ".lock"]
    assert transcripts_with(home, "marzipan")


@pytest.mark.parametrize(
    ("provider", "ours", "theirs"), [("claude", "sdk-py", "cli"), ("codex", "python_sdk", "cli_rs")]
)
async def test_a_persons_session_is_spared(provider, ours, theirs, ask, scrubbed_env):
    attempt = await ask(provider, directive(say="marzipan"))
    (transcript,) = transcripts_with(scrubbed_env["HOME"], "marzipan")
    transcript.write_text(transcript.read_text().replace(ours, theirs, 1))

    assert await asyncio.to_thread(remove_sessions, [attempt.session_id]) == 0
    assert transcript.exists()


async def test_codex_history_that_a_kept_fork_needs_is_spared(ask):
    first = await ask("codex", directive())
    fork = await ask("codex", directive(), session_id=first.session_id, fork_session=True)

    await asyncio.to_thread(remove_sessions, [first.session_id])

    later = await ask("codex", directive(), session_id=fork.session_id, fork_session=True)
    assert isinstance(later.outcome, Completed)

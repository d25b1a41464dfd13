"""The output of subagents, which the real Claude Code leaves out of its stream."""

from tests.support.calls import directive

SUBAGENT = {"subagent": 1, "sub_in": 7000, "sub_out": 900}


async def test_each_response_has_its_own_figure_and_so_its_own_price(ask):
    attempt = await ask("claude", directive(**SUBAGENT, sub_tools=1))

    figures = [(usage.input_tokens, usage.output_tokens) for usage in attempt.responses.values()]
    assert sorted(figures) == [(100, 20), (100, 20), (7000, 900), (7000, 900)]


async def test_remainder_covers_them_without_a_transcript(ask, model_server, monkeypatch):
    lines = "executor_service.providers.session_files.SessionFile.new_lines"
    monkeypatch.setattr(lines, lambda _: iter(()))

    attempt = await ask("claude", directive(**SUBAGENT, sub_tools=1))

    (remainder,) = [usage for usage in attempt.responses.values() if usage.remainder]
    assert (remainder.input_tokens, remainder.output_tokens) == (0, 1798)
    assert attempt.exact and attempt.tokens == model_server.billed()


async def test_subagent_and_compaction_together_are_exact(ask, model_server):
    attempt = await ask("claude", directive(**SUBAGENT, **{"in": 190_000}))

    assert "compacting the conversation" in attempt.activities
    assert attempt.exact and attempt.tokens == model_server.billed()


async def test_stop_keeps_the_output_of_a_subagent_that_had_finished(ask, model_server):
    prompt = directive(**SUBAGENT, hang=2)

    def hangs(attempt):
        return model_server.in_state("hanging") and attempt.tokens[0] == 7200

    attempt = await ask.stop("claude", prompt, hangs)

    assert attempt.tokens == model_server.reported() == (7200, 921)


async def test_request_cut_before_any_usage_is_a_lower_bound(ask, model_server, spoil_request):
    spoil_request(2, "empty")

    attempt = await ask("claude", directive(**SUBAGENT))

    assert not attempt.exact and attempt.tokens == model_server.reported() != model_server.billed()


async def test_refusal_then_success_is_exact(ask, model_server):
    attempt = await ask("claude", directive(**SUBAGENT, sub_fail=529, sub_fail_times=1))

    assert attempt.exact and attempt.tokens == model_server.billed()

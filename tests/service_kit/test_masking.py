import json

import pytest

from service_kit import environment
from service_kit.masking import StreamMask, conceal, hide_variables, mask, mask_excerpt, reveal

KEY = "sk-test-0123456789abcdefs"


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("ANTHROPIC_API_KEY", KEY, "[hidden]"),
        ("CLAUDE_CODE_OAUTH_TOKEN", KEY, "[hidden]"),
        ("AWS_BEARER_TOKEN_BEDROCK", KEY, "[hidden]"),
        ("AWS_SECRET_ACCESS_KEY", "/slash+first", "[hidden]"),
        ("stripe_key", KEY, "[hidden]"),
        ("PGPASSWORD", "hunter2", "[hidden]"),
        ("DATABASE_URL", "mysql://me:hunter2@db/app", "mysql://me:[hidden]@db/app"),
        ("POSTGRES_PASSWORD", "postgres", None),
        ("SORT_KEY", "created_at", None),
        ("MAX_THINKING_TOKENS", "128000", None),
        ("API_KEY_FILE", "/run/secrets/the-api-key", None),
        ("PWD", "/home/somebody/project", None),
        ("SSH_AUTH_SOCK", "/run/user/1000/agent", None),
    ],
)
def test_which_variables_are_secret(name, value, shown):
    hide_variables({name: value})
    assert mask(value) == (shown or value)


def test_quoted_and_indented_forms_are_masked():
    password, pem = 'it\'s "so" good', f"-----BEGIN KEY-----\n{KEY}\n-----END KEY-----"
    hide_variables({"DB_PASSWORD": password, "PRIVATE_KEY": pem})
    assert mask(json.dumps(password)) == '"[hidden]"'
    assert mask("+ echo 'it'\\''s \"so\" good'") == "+ echo '[hidden]'"
    assert KEY not in mask(pem.replace("\n", "\n  "))


def test_a_secret_is_masked_wherever_the_stream_is_split():
    hide_variables({"A_TOKEN": KEY, "B_TOKEN": KEY + "-longer"})
    text = f"s{KEY}{KEY}-longer sk-te {KEY}"
    for size in range(1, len(text) + 1):
        stream = StreamMask()
        parts = [stream.feed(text[at : at + size]) for at in range(0, len(text), size)]
        assert "".join(parts) + stream.rest() == "s[hidden][hidden] sk-te [hidden]"


def test_a_secret_that_was_cut_is_masked():
    hide_variables({"A_TOKEN": KEY})
    assert mask_excerpt(f"{KEY[5:]} and {KEY[:-5]}") == "[hidden] and [hidden]"


def test_an_output_that_only_quotes_a_label_is_restored_as_it_was():
    hide_variables({"A_TOKEN": KEY})
    output = f"[hidden:3fa9c1] [hidden::3fa9c1] {conceal(KEY)} {KEY}"
    assert reveal(conceal(output)) == output


def test_a_stored_output_is_whole_again_only_with_the_same_secret(monkeypatch):
    hide_variables({"A_TOKEN": KEY})
    output = f'{{"key": "{KEY}", "note": "[hidden]"}}'
    stored = conceal(output)
    assert KEY not in stored and json.loads(stored)
    assert reveal(stored) == output
    monkeypatch.setattr(environment, "_secrets", frozenset({"another-secret"}))
    assert reveal(stored) is None

import hashlib

import pytest

from service_kit.callers import MAY_READ_RUNS, MAY_STEER, Grant, Role
from service_kit.errors import InvalidArgument, PermissionDenied, Unauthenticated
from service_kit.tokens import Guard, own_token, read_tokens, server_guard

GUARD = Guard(lambda: {f"{role}-token": Grant(role) for role in Role})


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def test_a_refusal_names_the_roles_that_would_do():
    with pytest.raises(PermissionDenied, match="role run or operate, and the token has write"):
        GUARD.check(bearer("write-token"), MAY_STEER)


def test_the_tokens_user_stands_whoever_the_client_says_it_is():
    guard = Guard(lambda: {"named": Grant(Role.RUN, "ann", "red"), "bare": Grant()})
    named, bare = (
        guard.check(bearer(token) | {"runtally-user": "bob%40desk"}, MAY_STEER)
        for token in ("named", "bare")
    )
    assert (named.user, named.labels) == ("ann", {"user": "ann", "team": "red"})
    assert (bare.user, bare.labels) == ("bob@desk", {})


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer ", "read-token", "Basic read-token", "Bearer read", "Bearer é"]
)
def test_anything_but_a_whole_bearer_token_is_refused(header):
    with pytest.raises(Unauthenticated):
        GUARD.check({"authorization": header}, MAY_READ_RUNS)


def test_a_digest_accepts_its_token_and_is_not_one_itself():
    entry = "sha256:" + hashlib.sha256(b"a-token").hexdigest()
    guard = Guard(lambda: {entry: Grant()})
    guard.check(bearer("a-token"), MAY_STEER)
    with pytest.raises(Unauthenticated):
        guard.check(bearer(entry), MAY_STEER)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_token_file_as_people_save_it(tmp_path, encoding):
    text = "# équipe\r\n\r\n  one#1\tREAD  # dashboards\r\ntwo write\r\nthree"
    text += "\r\nfour run team=red user=zoë@example.com \r\nfive run user=ann"
    (tmp_path / "tokens").write_bytes(text.encode(encoding))
    assert read_tokens(tmp_path / "tokens") == {
        "one#1": Grant(Role.READ),
        "two": Grant(Role.WRITE),
        "three": Grant(Role.OPERATE),
        "four": Grant(Role.RUN, "zoë@example.com", "red"),
        "five": Grant(Role.RUN, "ann", "ann"),
    }


@pytest.mark.parametrize(
    "line",
    [
        "read my-secret",
        "my-secret read write",
        "my-secrét",
        "my-secret:read",
        "first read",
        "my-secret run",
        "my-secret user=ann",
        "my-secret run team=",
        "my-secret run team=*",
        "my-secret run user=ann,team=red",
        "my-secret run team=red team=blue",
        "my-secret run group=red",
        "sha256:my-secret",
    ],
)
def test_a_wrong_line_is_named_and_not_quoted(tmp_path, line):
    (tmp_path / "tokens").write_text(f"first\n{line}\n")
    with pytest.raises(InvalidArgument, match="tokens:2") as caught:
        read_tokens(tmp_path / "tokens")
    assert "my-secr" not in str(caught.value)


def test_a_server_does_not_start_on_an_empty_token_file(tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text("# none yet\n")
    monkeypatch.setenv("RUNTALLY_ACCEPTED_TOKENS_FILE", str(tmp_path / "tokens"))
    with pytest.raises(InvalidArgument, match="holds no token"):
        server_guard()


def test_the_generated_token_is_kept_and_goes_only_to_local_servers():
    early_client = own_token(local=True)
    first, second = server_guard(), server_guard()
    for guard in (first, second):
        guard.check(bearer(early_client()), MAY_STEER)
    assert own_token(local=False) is None


def test_a_clients_token_file_is_read_again(tmp_path, monkeypatch, wait_until):
    (tmp_path / "token").write_text("first-token\n")
    monkeypatch.setenv("RUNTALLY_TOKEN_FILE", str(tmp_path / "token"))
    token = own_token(local=False)
    assert token() == "first-token"
    (tmp_path / "token").write_text("second-token\n")
    wait_until(lambda: token() == "second-token")

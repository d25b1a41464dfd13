import hashlib

import pytest

from service_kit.errors import InvalidArgument, PermissionDenied, Unauthenticated
from service_kit.service import Role
from service_kit.tokens import Guard, own_token, read_tokens, server_guard

GUARD = Guard(lambda: {f"{role}-token": role for role in Role})


@pytest.mark.parametrize(
    ("held", "allowed"),
    [("read", {"read"}), ("write", {"read", "write"}), ("operate", {"read", "write", "operate"})],
)
def test_a_role_includes_those_below_it(held, allowed):
    for needed in Role:
        if needed in allowed:
            GUARD.check(f"Bearer {held}-token", needed)
        else:
            with pytest.raises(PermissionDenied, match=f"needs the role {needed}"):
                GUARD.check(f"Bearer {held}-token", needed)


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer ", "read-token", "Basic read-token", "Bearer read", "Bearer é"]
)
def test_anything_but_a_whole_bearer_token_is_refused(header):
    with pytest.raises(Unauthenticated):
        GUARD.check(header, Role.READ)


def test_a_digest_accepts_its_token_and_is_not_one_itself():
    entry = "sha256:" + hashlib.sha256(b"a-token").hexdigest()
    guard = Guard(lambda: {entry: Role.READ})
    guard.check("Bearer a-token", Role.READ)
    with pytest.raises(Unauthenticated):
        guard.check(f"Bearer {entry}", Role.READ)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_token_file_as_people_save_it(tmp_path, encoding):
    text = "# équipe\r\n\r\n  one#1\tREAD  # dashboards\r\ntwo write\r\nthree"
    (tmp_path / "tokens").write_bytes(text.encode(encoding))
    assert read_tokens(tmp_path / "tokens") == {"one#1": "read", "two": "write", "three": "operate"}


@pytest.mark.parametrize(
    "line",
    [
        "read my-secret",
        "my-secret read write",
        "my-secrét",
        "my-secret:read",
        "first read",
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
        guard.check(f"Bearer {early_client()}", Role.OPERATE)
    assert own_token(local=False) is None


def test_a_clients_token_file_is_read_again(tmp_path, monkeypatch, wait_until):
    (tmp_path / "token").write_text("first-token\n")
    monkeypatch.setenv("RUNTALLY_TOKEN_FILE", str(tmp_path / "token"))
    token = own_token(local=False)
    assert token() == "first-token"
    (tmp_path / "token").write_text("second-token\n")
    wait_until(lambda: token() == "second-token")

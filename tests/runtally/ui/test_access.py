"""What the dashboard refuses."""

import pytest

from runtally.ui.command import check_exposure
from service_kit.addresses import TcpAddress
from service_kit.errors import InvalidArgument
from tests.support.dashboard import Dashboard
from tests.support.runs import bash, write_workflow


def test_requests_with_no_key_from_another_origin_or_with_another_host(cli):
    write_workflow(cli, "hello", bash("a", "true"))
    outside = cli.write("outside.yaml", "{name: outside, nodes: [{id: a, bash: 'true'}]}")
    dashboard = Dashboard(cli).start()
    link, stranger = dashboard.process.stdout.splitlines()[0], dashboard.session()
    assert stranger.get(f"{dashboard.url}/?key=é").status_code == 401
    assert stranger.head(link).status_code == 401 and dashboard.link == link
    ours, url = dashboard.signed_in()
    dashboard.process.wait_for("For another browser")
    assert stranger.get(link).status_code == 401
    assert url.rpartition("/")[2] not in ours.get(dashboard.url).text

    def start(session, headers=None, workflow="hello"):
        form = {"workflow": workflow}
        return session.post(f"{url}/actions/start", json=form, headers=headers).status_code

    (cookie,) = ours.cookies
    forged = {"cookie": f"{cookie.name}=9{cookie.value}"}
    for path in ("/", "/runs", "/runs/a", "/start", "/spend.csv", "/output/a", "/changes/a"):
        for headers in ({}, {"accept": "text/event-stream"}, forged):
            assert stranger.get(url + path, headers=headers).status_code == 401
    _, other_url = dashboard.signed_in()
    borrowed = {"cookie": f"{cookie.name}={cookie.value}"}
    assert stranger.get(f"{other_url}/", headers=borrowed).status_code == 401
    assert start(stranger) == start(ours, {"x-proof": None}) == 401
    for headers in (
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"host": "rebound.invalid", "origin": "http://rebound.invalid"},
        {"host": "localhost.invalid:80", "origin": "http://localhost.invalid:80"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "image"},
    ):
        assert ours.get(url, headers=headers).status_code == start(ours, headers) == 403
    assert start(ours, {"origin": None}) == 403
    assert start(ours, workflow=str(outside)) == 404
    assert "No runs yet" in ours.get(f"{url}/runs").text

    linked = ours.get(
        f"{url}/", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
    )
    assert linked.ok and "default-src 'none'" in linked.headers["content-security-policy"]
    for path, status in {
        "/nowhere": 404,
        "/runs/abc": 404,
        "/runs/%00": 400,
        "/output/abc?node=a": 404,
        "/runs?status=odd": 400,
        "/runs?q=%00": 400,
        "/runs?page=odd": 400,
        "/spend?since=odd": 400,
        "/spend?by=odd": 400,
        "/spend.csv?where=odd": 400,
        "/compare?run=a": 400,
    }.items():
        assert ours.get(url + path).status_code == status, path
    for body in (b"[", b'{"run": 1}', b"\xff", b"{}", b" " * 2**21):
        assert ours.post(f"{url}/actions/answer", data=body).status_code == 400
    assert "Traceback" not in dashboard.process.stderr


@pytest.mark.parametrize(
    ("listen", "url", "has_tls", "services", "complaint"),
    [
        ("0.0.0.0:1", "", True, "a:1", "give --url"),
        ("0.0.0.0:1", "https://a", False, "a:1", "in the clear"),
        ("0.0.0.0:1", "http://a", True, "a:1", "in the clear"),
        ("127.0.0.1:1", "http://a", False, "a:1", "in the clear"),
        ("0.0.0.0:1", "https://a", True, "", "needs servers"),
        ("0.0.0.0:1", "https://a", True, "unix:/a", "needs servers"),
        ("0.0.0.0:1", "https://a/path", True, "a:1", "write it as"),
        ("0.0.0.0:1", "https://[a", True, "a:1", "write it as"),
    ],
)
def test_it_is_not_exposed_by_mistake(monkeypatch, listen, url, has_tls, services, complaint):
    monkeypatch.setenv("RUNTALLY_EXECUTOR", services)
    monkeypatch.setenv("RUNTALLY_ACCOUNTING", services)
    with pytest.raises(InvalidArgument, match=complaint):
        check_exposure(TcpAddress.parse(listen), url, has_tls)

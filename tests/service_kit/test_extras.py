import json
import shlex
import sys

import pytest

from service_kit.extras import install_command

PIP = [sys.executable, "-m", "pip", "install"]
FOLDER = {"url": "file:///my%20src", "dir_info": {}}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    def install(installer, origin):
        info = tmp_path / "runtally-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: runtally\nVersion: 1\n")
        (info / "INSTALLER").write_text(f"{installer}\n")
        (info / "direct_url.json").write_text(json.dumps(origin))

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    return install


@pytest.mark.parametrize(
    ("installer", "origin", "expected"),
    [
        ("pip", FOLDER, [*PIP, "/my src[codex]"]),
        (
            "pip",
            {"url": "https://example.com/r.whl"},
            [*PIP, "runtally[codex] @ https://example.com/r.whl"],
        ),
        (
            "pip",
            {"url": "file:///src", "vcs_info": {"vcs": "git", "requested_revision": "v1"}},
            [*PIP, "runtally[codex] @ git+file:///src@v1"],
        ),
        (
            "uv",
            {"url": "file:///src", "dir_info": {"editable": True}},
            ["uv", "pip", "install", "--python", sys.executable, "--editable", "/src[codex]"],
        ),
    ],
)
def test_an_extra_goes_into_this_installation_from_its_source(
    installed, installer, origin, expected
):
    installed(installer, origin)
    assert shlex.split(install_command("codex")) == expected


def test_a_uv_tool_keeps_the_extras_that_it_has(installed, tmp_path):
    installed("uv", FOLDER)
    (tmp_path / "uv-receipt.toml").write_text(
        '[tool]\nrequirements = [{name = "runtally", extras = ["claude"]}, '
        '{name = "other", extras = ["x"]}]'
    )
    assert install_command("codex") == "uv tool install '/my src[claude,codex]'"

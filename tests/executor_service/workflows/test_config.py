import pytest

from executor_service.workflows.discovery import collect_files
from executor_service.workflows.loader import load_workflow
from service_kit.errors import InvalidArgument

CONFIG = """\
assistent: codex
botName: Archon
worktree: {base_branch: dev, initSubmodules: false}
assistants:
  claude: {modle: opus, claudeBinaryPath: /opt/claude}
  codex: {modelReasoningEffort: none}
"""


def test_misspelt_config_keys_warn_whoever_loads_the_copy(tmp_path, scrubbed_process):
    (tmp_path / ".archon").mkdir()
    (tmp_path / ".archon/config.yaml").write_text(CONFIG)
    (tmp_path / "w.yaml").write_text("name: w\nnodes: [{id: a, bash: x}]")
    copy = collect_files("w.yaml", tmp_path)
    workflow = load_workflow(copy.files, copy.workflow)
    assert workflow.settings.init_submodules is False
    assert [line.partition("config.yaml:")[2] for line in workflow.warnings] == [
        "1: unknown key `assistent` is ignored; did you mean `assistant`?",
        "3: unknown key `base_branch` is ignored; did you mean `baseBranch`?",
        "5: unknown key `modle` is ignored; did you mean `model`?",
        "6: `modelReasoningEffort` cannot be 'none'; use minimal, low, medium, high, xhigh, max, "
        "ultra, persistent; "
        "it is ignored",
    ]


def test_an_unknown_provider_is_traced_to_the_config():
    files = {"w": "name: w\nnodes: [{id: a, prompt: x}]", ".archon/config.yaml": "assistant: X"}
    with pytest.raises(InvalidArgument, match=r"no provider `X` \(from config.yaml\)"):
        load_workflow(files, "w")


def test_an_archon_home_of_an_unknown_user_is_refused(tmp_path, scrubbed_process, monkeypatch):
    monkeypatch.setenv("ARCHON_HOME", "~no-such-user/x")
    with pytest.raises(InvalidArgument, match="ARCHON_HOME"):
        collect_files("w", tmp_path)

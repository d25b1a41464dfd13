import pytest

from executor_service.workflows.discovery import collect_files, list_workflows
from executor_service.workflows.loader import load_workflow
from service_kit.errors import InvalidArgument


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNTALLY_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ARCHON_HOME", str(tmp_path / "archon-home"))

    def write(files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "my project"

    return write


def workflow(name, *nodes):
    listed = ", ".join(f"{{id: n{n}, {node}}}" for n, node in enumerate(nodes or ["bash: x"]))
    return f"name: {name}\nnodes: [{listed}]"


def in_project(files):
    return {f"my project/{path}": text for path, text in files.items()}


def test_only_what_the_run_can_need_is_collected(write):
    needed = {
        ".archon/workflows/main.yml": workflow("main", "include: block", "workflow: kid"),
        ".archon/workflows/sub/block.yaml": workflow("block", "command: plan, mcp: ./mcp.json"),
        ".runtally/workflows/kid.yaml": workflow("kid", "script: go, runtime: uv"),
        ".archon/commands/defaults/plan.md": "Plan",
        ".archon/scripts/go.py": "from lib import text",
        ".archon/scripts/lib/__init__.py": "",
        ".archon/scripts/lib/text.py": "open('page.html'), open('logo.png'), '.env', 'key'",
        ".archon/scripts/page.html": "",
        "mcp.json": "{}",
    }
    others = {
        ".archon/workflows/other.yaml": workflow("other"),
        ".archon/workflows/broken.yaml": b"\xff{",
        ".archon/commands/other.md": "",
        ".archon/scripts/other.py": "",
        ".archon/scripts/logo.png": b"\x89PNG\0",
        ".archon/scripts/.env": "SECRET",
        ".archon/scripts/key.json": "SECRET",
        ".archon/config.yaml": "streaming: {token: SECRET}\nworktree: {baseBranch: dev}\ndocs:",
    }
    source = collect_files("main", write(in_project(needed | others)))
    config = {".runtally/config.yaml": '{"worktree":{"baseBranch":"dev"}}'}
    assert dict(source.files) == needed | config
    for name in (source.workflow, "kid"):
        assert load_workflow(source.files, name).warnings == ()


SCOPES = ("my project/.runtally", "my project/.archon", "home", "archon-home", "bundled/.archon")


@pytest.mark.parametrize("strongest", range(len(SCOPES)))
def test_the_stronger_scope_wins(write, strongest):
    files = {"home/config.yaml": "search_path: [../bundled]"}
    for scope in SCOPES[strongest:]:
        files[f"{scope}/workflows/w.yaml"] = workflow("w", "command: c") + f"\ndescription: {scope}"
        files[f"{scope}/commands/c.md"] = scope
    source = collect_files("w", write(files))
    assert load_workflow(source.files, source.workflow).description == SCOPES[strongest]
    assert [text for path, text in source.files.items() if ".md" in path] == [SCOPES[strongest]]


def test_the_projects_config_lies_over_the_home_one(write):
    project = write(
        {
            "archon-home/config.yaml": "env: {A: home, B: home}\ndefaultAssistant: codex",
            "my project/.archon/config.yaml": "env: {A: 1, C: true}\ncommands: {folder: prompts}",
            "my project/prompts/c.md": "x",
            "my project/.archon/workflows/w.yaml": workflow("w", "command: c"),
        }
    )
    loaded = load_workflow(collect_files("w", project).files, "w")
    assert loaded.settings.env == {"A": "1", "B": "home", "C": "true"}
    assert (loaded.providers, loaded.warnings) == ({"codex"}, ())


def test_a_packaged_workflow_has_only_its_own_commands(write):
    files = {
        ".archon/workflows/pack/one/workflow.yaml": workflow("one", "command: a", "command: b"),
        ".archon/workflows/pack/one/commands/a.md": "own",
        ".archon/commands/a.md": "shared",
        ".archon/commands/b.md": "shared",
    }
    source = collect_files("one", write(in_project(files)))
    assert list(files)[:2] == sorted(source.files, reverse=True)


def test_names_match_exactly_or_in_any_case_or_by_file(write):
    names = ("fix", "Review", "team-review-pr", "team-deploy", "team-deploy-all")
    project = write(
        in_project({f".archon/workflows/{n}.yaml": workflow(name) for n, name in enumerate(names)})
    )
    for asked, index in {"fix": 0, "review": 1, "3": 3}.items():
        assert collect_files(asked, project).workflow == f".archon/workflows/{index}.yaml"
    with pytest.raises(InvalidArgument, match="mean `team-review-pr` or `team-deploy` or"):
        collect_files("team", project)
    with pytest.raises(InvalidArgument, match="did you mean `Review`"):
        collect_files("Reveiw", project)


def test_a_file_given_by_path_finds_what_lies_beside_it(write, tmp_path):
    project = write(
        {
            "elsewhere/flow é.yaml": "\ufeff" + workflow("w", "include: block", "command: b"),
            "elsewhere/block.yaml": workflow("block", "command: a"),
            "elsewhere/compose.yaml": "services: {}",
            "elsewhere/commands/a.md": "a\r\n",
            "my project/.runtally/commands/b.md": "b",
        }
    )
    source = collect_files(str(tmp_path / "elsewhere/flow é.yaml"), project)
    assert (len(source.files), source.files["commands/a.md"]) == (4, "a\n")
    assert load_workflow(source.files, source.workflow).warnings == ()


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"config.yaml": "search_path: [nowhere]"}, "names nowhere, which is no folder"),
        ({"config.yaml": "commands: {folder: ../out}"}, "stays inside the project"),
        ({"config.yaml": "\ntiers: {small: cheap}"}, "config.yaml:2: "),
        ({"workflows/w.yaml": "name: é".encode("latin-1")}, "not UTF-8"),
        ({"workflows/w.yaml": "#" * (5 << 20)}, "larger than 4 MiB"),
    ],
)
def test_what_cannot_be_read_is_named(write, files, complaint):
    project = write({f"my project/.runtally/{path}": text for path, text in files.items()})
    with pytest.raises(InvalidArgument, match=complaint):
        collect_files("w", project)


def test_one_bad_file_does_not_hide_the_others(write):
    files = {
        ".archon/workflows/good.yaml": workflow("good", "bash: x, typo: 1"),
        ".archon/workflows/bad.yaml": "nodes: [",
        ".archon/workflows/binary.yaml": b"\xff",
    }
    listed = list_workflows(write(in_project(files)))
    assert [(entry.name, bool(entry.error), len(entry.warnings)) for entry in listed] == [
        ("bad", True, 0),
        ("binary", True, 0),
        ("good", False, 1),
    ]


def test_a_script_brings_modules_whose_names_are_several_words(write):
    scripts = {
        "main.ts": 'import "./api.client"; import "./my lib";',
        "api.client.ts": "",
        "my lib/index.ts": "",
        "api.server.ts": "",
    }
    files = {f".runtally/scripts/{name}": text for name, text in scripts.items()}
    files[".runtally/workflows/w.yaml"] = workflow("w", "script: main, runtime: bun")
    copied = collect_files("w", write(in_project(files))).files
    assert files.keys() - set(copied) == {".runtally/scripts/api.server.ts"}


def test_a_script_in_a_folder_named_like_scripts_brings_the_modules_above_it(write):
    files = {
        ".runtally/scripts/ci-scripts/main.ts": 'import "../helper";',
        ".runtally/scripts/helper.ts": "",
        ".runtally/workflows/w.yaml": workflow("w", "script: main, runtime: bun"),
    }
    assert set(collect_files("w", write(in_project(files))).files) == files.keys()


def test_a_name_with_its_suffix_is_told_to_drop_it(write):
    text = workflow("w", "script: main.py, runtime: uv")
    copy = collect_files("w", write(in_project({".runtally/workflows/w.yaml": text})))
    assert "name it `main`" in load_workflow(copy.files, copy.workflow).warnings[0]


def test_a_part_of_a_name_is_suggested_and_only_a_workflow_node_takes_it(write):
    files = {
        ".archon/workflows/a.yaml": workflow("deploy-to-production"),
        ".archon/workflows/b.yaml": workflow("main", "workflow: production"),
    }
    project = write(in_project(files))
    for part in ("deploy", "production"):
        with pytest.raises(InvalidArgument, match=r"did you mean `deploy-to-production`\?"):
            collect_files(part, project)
    collected = collect_files("MAIN", project)
    (warning,) = load_workflow(collected.files, collected.workflow).warnings
    assert "`production` is taken to mean workflow deploy-to-production" in warning


def test_a_default_is_described_as_a_node_would_get_it():
    text = workflow("w") + "\ninputs: {a: {default: true}, b: {default: [x]}, c: {default: x}, d: }"
    inputs = load_workflow({"w.yaml": text}, "w").inputs
    assert [each.default for each in inputs] == ["true", '["x"]', "x", ""]

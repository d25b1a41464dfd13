from executor_service.workflows.discovery import collect_files, list_workflows
from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import outputs
from tests.support.programs import require_program

project = projects.project

PACK = ".archon/workflows/orchard"


async def test_a_packs_workflows_share_modules_scripts_and_documents(project):
    require_program("bun")
    for path, text in {
        ".shared/words.ts": "export { word } from './deep/fruit.ts';",
        ".shared/deep/fruit.ts": "export const word = 'pear';",
        ".shared/sizes.py": "size = 3",
        ".shared/scripts/count.py": """
            import pathlib, sys
            sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))
            from sizes import size
            print(size)
        """,
        ".shared/policy/rules.md": "Be kind.",
        ".shared/token.txt": "nothing names this",
        ".shared/labels.yaml": "name: not a workflow",
        "pick/scripts/say.ts": "import { word } from '../../.shared/words.ts'; console.log(word);",
        "pick/pick.yaml": """
            name: pick
            nodes:
              - {id: say, script: say, runtime: bun}
              - {id: count, script: count, runtime: uv}
              - {id: read, bash: cat "$PACK_DIR"/.shared/policy/*}
              - id: ask
                provider: anthropic
                model: claude-sonnet-4-6
                prompt: "[[model tag=ask]] Read $PACK_DIR/.shared/policy/rules.md"
        """,
    }.items():
        project.write(f"{PACK}/{path}", text)
    run = await project.run("""
        nodes:
          - {id: p, include: pick}
          - {id: own, bash: 'PACK_DIR=mine; echo $PACK_DIR'}
          - {id: stop, depends_on: [p], bash: test -e mended}
    """)
    got = outputs(run)
    assert [got[name] for name in ("p__say", "p__count", "p__read")] == ["pear", "3", "Be kind."]
    assert got["own"] == "mine"
    assert f"/{PACK}/.shared/policy/rules.md" in project.sent("ask")[0]
    assert f"{PACK}/.shared/token.txt" not in collect_files("main", project.folder).files
    assert [entry.name for entry in list_workflows(project.folder)] == ["main", "pick"]

    project.write(f"{PACK}/.shared/deep/fruit.ts", "export const word = 'fig';")
    assert outputs(await project.resume(run, reload=True))["p__say"] == "fig"
    assert len(project.sent("ask")) == 1

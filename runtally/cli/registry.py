"""The list of commands. A command's module is imported only when the command is used."""

from importlib import import_module

import click

# By section of the help: a command's name, its "module:attribute", and a summary. The module is in
# this package, or with a dot before it in the one above.
SECTIONS: dict[str, list[tuple[str, str, str]]] = {
    "Run workflows": [
        ("run", "starting:run", "Run a workflow."),
        ("resume", "redoing:resume", "Continue a failed or paused run."),
        ("fork", "redoing:fork", "Start a new run from one node of another."),
        ("approve", "steering:approve", "Approve the gate that a run is paused at."),
        ("reject", "steering:reject", "Reject the gate that a run is paused at."),
        ("decide", "steering:decide", "Give a gate any of its decisions."),
        ("signal", "steering:signal", "Send an event that a run waits for."),
        ("cancel", "steering:cancel", "Stop a run for good."),
    ],
    "Look at runs": [
        ("ui", ".ui.command:ui", "Open the live dashboard in a browser."),
        ("runs", "reading:runs", "List runs, newest first."),
        ("show", "reading:show", "Show a run's nodes, result and usage."),
        ("watch", "steering:watch", "Follow a run until it ends or needs a person."),
        ("output", "reading:output", "Print a run's result, or one node's output."),
        ("logs", "reading:logs", "Print the transcripts of a run's nodes."),
        ("diff", "run_files:diff", "Print what a run or a node changed."),
        ("artifacts", "run_files:artifacts", "List, print or copy a run's artifacts."),
        ("events", "reading:events", "List the events in a run's ledger."),
        ("actions", "actions:actions", "List who started, answered or changed what."),
    ],
    "Account for usage": [
        ("report", "reporting:report", "Write a run's report as Markdown, JSON or HTML."),
        ("compare", "reporting:compare", "Set runs side by side."),
        ("spend", "spending:spend", "Say where the money went."),
        ("budget", "budgeting:budget", "Set, list and delete standing budgets."),
        ("reprice", "spending:reprice", "Price past usage again with today's prices."),
        ("import", "importing:import_", "Import the usage of Claude Code, Codex or Archon."),
    ],
    "Set up a project": [
        ("init", "setup:init", "Write a starter workflow."),
        ("workflows", "validating:workflows", "List the project's workflows."),
        ("validate", "validating:validate", "Check workflows without running them."),
        ("schema", "validating:schema", "Print the JSON Schema of workflow files."),
        ("doctor", "doctor:doctor", "Say what is missing and how to get it."),
        ("completion", "setup:completion", "Print a shell's completion script."),
    ],
    "Operate": [
        ("serve", "serving:serve", "Serve the accounting or executor service."),
        ("migrate", "serving:migrate", "Bring a database's schema up to date."),
        ("ledger", "ledger:ledger", "Verify or rebuild the sums, or void a run."),
        ("clean", "retention:clean", "Remove the worktrees of old runs."),
        ("prune", "retention:prune", "Remove old outputs and keep their totals."),
    ],
}


class LazyGroup(click.Group):
    """Holds a placeholder for each command, which is enough for help and suggestions."""

    def __init__(self, name: str, description: str) -> None:
        super().__init__(name, help=description)
        self.context_settings = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
        self._locations: dict[str, str] = {}
        for commands in SECTIONS.values():
            for command, location, summary in commands:
                self.add_command(click.Command(command, short_help=summary))
                self._locations[command] = location

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if location := self._locations.get(args[0]):
            module, attribute = location.split(":")
            self.add_command(getattr(import_module(f".{module}", __package__), attribute), args[0])
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, _, summary in commands])

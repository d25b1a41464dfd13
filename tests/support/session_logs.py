"""Made-up session logs, and what a ledger should say of them."""

from tests.tools import make_logs

SOURCES = {"claude": "claude-code", "codex": "codex"}


def write_corpus(home, megabytes, seed, legacy=0.2, agents=("claude", "codex")):
    """Returns the truth about it, as in make_logs.py."""
    corpus = make_logs.Corpus(home, seed)
    for agent in agents:
        while corpus.sizes[f".{agent}"] < megabytes * 1e6 / len(agents):
            getattr(make_logs, f"{agent}_session")(corpus, corpus.chance(legacy))
    return corpus.truth()


def expected(truth, agent):
    """Input, output and the sessions that are a lower bound."""
    on_disk = truth[agent]["on_disk"]
    return on_disk["input"], on_disk["output"], set(truth[agent].get("short_sessions", ()))


def reported(cli, agent, **options):
    """The same three, from `runtally spend`."""
    spend = cli.json("spend", "--by", "session", "--where", f"source={SOURCES[agent]}", **options)
    short = {row["key"] for row in spend["rows"] if not row["usage"]["complete"]}
    return spend["total"]["input_tokens"], spend["total"]["output_tokens"], short

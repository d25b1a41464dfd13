"""Session logs: a first import, and asking again, beside ccusage and tokscale.

    python -m bench.sessions [--mb 3000] [--rounds 3] [--keep FOLDER]

The peers are taken from PATH, or else installed from npm. They run offline, and every program gets
a HOME that holds only the made-up logs. A wrong total of ours ends it with an error.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from bench.projects import ROOT
from bench.timings import median_and_spread, print_table, rounded
from tests.support.cli import RUNTALLY
from tests.support.session_logs import write_corpus

AGENTS = ("claude", "codex")
_ARCH = "arm64" if platform.machine() in ("aarch64", "arm64") else "x64"
# The bare binaries, without the time that a Node.js wrapper takes to start.
PEERS = {
    "ccusage": (f"@ccusage/ccusage-linux-{_ARCH}@20.0.24", ["daily", "--offline", "--json"]),
    "tokscale": (f"@tokscale/cli-linux-{_ARCH}-gnu@4.17.0", ["models", "--json", "--no-spinner"]),
}
FIRST, AGAIN = "`runtally import claude`, then `codex`", "`runtally spend` after new work"


def find_peer(name: str, folder: Path) -> list[str]:
    package, arguments = PEERS[name]
    if program := shutil.which(name):
        return [program, *arguments]
    installed = folder / "node_modules" / package.rpartition("@")[0]
    if not installed.exists():
        npm = ["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix"]
        subprocess.run([*npm, str(folder), package], check=True, stdout=sys.stderr)
    binary = next(path for path in installed.rglob(name) if path.is_file())
    binary.chmod(0o755)
    return [str(binary), *arguments]


class Bench:
    def __init__(self, folder: Path, megabytes: float) -> None:
        self.home, self.state = folder / f"home-{megabytes:g}", folder / "state"
        if not (self.home / "truth.json").exists():
            tool = [sys.executable, str(ROOT / "tests/tools/make_logs.py"), str(self.home)]
            subprocess.run([*tool, f"--mb={megabytes}", "--seed=7"], check=True, stdout=sys.stderr)
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "CLAUDE_CONFIG_DIR": str(self.home / ".claude"),
            "CODEX_HOME": str(self.home / ".codex"),
            "RUNTALLY_HOME": str(self.state),
            "TOKSCALE_PRICING_CACHE_ONLY": "1",
        }
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.cpu_seconds: dict[str, list[float]] = defaultdict(list)

    def run(self, command: list[str]) -> str:
        return subprocess.run(
            command, env=self.env, cwd=self.home, check=True, capture_output=True, text=True
        ).stdout

    def measure(self, title: str, *commands: list[str]) -> str:
        began, cpu = time.perf_counter(), sum(os.times()[2:4])
        outputs = list(map(self.run, commands))
        self.seconds[title].append(time.perf_counter() - began)
        self.cpu_seconds[title].append(sum(os.times()[2:4]) - cpu)
        return outputs[-1]

    def peak_megabytes(self, *commands: list[str]) -> float:
        """The resident memory of all their processes together, looked at every 20 ms."""
        others = set(psutil.Process().children())
        running = threading.Thread(target=lambda: list(map(self.run, commands)))
        running.start()
        peak = 0
        while running.is_alive():
            with suppress(psutil.Error):
                ours = set(psutil.Process().children()) - others
                processes = ours.union(*(each.children(recursive=True) for each in ours))
                peak = max(peak, sum(process.memory_info().rss for process in processes))
            time.sleep(0.02)
        return peak / 1e6

    def round(self, peers: dict[str, list[str]], seed: int) -> None:
        shutil.rmtree(self.state, ignore_errors=True)
        self.measure(FIRST, *([*RUNTALLY, "import", agent] for agent in AGENTS))
        self.run(peers["tokscale"])  # Its cache is now as fresh as our ledger.
        before = set(self.home.glob(".c[lo]*/**/*.jsonl*"))
        truths = [json.loads((self.home / "truth.json").read_text())]
        try:
            truths.append(write_corpus(self.home, 0.1, seed))  # One more session of each agent.
            total = json.loads(self.measure(AGAIN, [*RUNTALLY, "spend", "--json"]))["total"]
            for name, command in peers.items():
                self.measure(name, command)
        finally:
            for added in set(self.home.glob(".c[lo]*/**/*.jsonl*")) - before:
                added.unlink()
        for leg in ("input", "output"):
            true = sum(truth[agent]["on_disk"][leg] for truth in truths for agent in AGENTS)
            if total[f"{leg}_tokens"] != true:
                sys.exit(f"wrong {leg} total: {total[f'{leg}_tokens']}, and not {true}")


def compare(rounds: int, megabytes: float = 3000, keep: Path | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _compare_in((keep or Path(scratch)).absolute(), megabytes, rounds)


def _compare_in(folder: Path, megabytes: float, rounds: int) -> None:
    peers = {name: find_peer(name, folder / "peers") for name in PEERS}
    bench = Bench(folder, megabytes)
    shutil.rmtree(bench.state, ignore_errors=True)
    # This also warms the disk cache, and is not timed.
    peak = bench.peak_megabytes(*([*RUNTALLY, "import", agent] for agent in AGENTS))
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        bench.round(peers, seed=1000 + number)
    rows = [
        [title, median_and_spread(samples), median_and_spread(bench.cpu_seconds[title])]
        for title, samples in bench.seconds.items()
    ]
    print_table([f"On {megabytes:,.0f} MB of logs", "Seconds", "CPU seconds"], rows)
    seconds = {title: median(samples) for title, samples in bench.seconds.items()}
    faster_peer = min(seconds[name] for name in peers)
    print(f"Asking again is {rounded(faster_peer / seconds[AGAIN])}x as fast as the faster peer.")
    passes = rounded(seconds[FIRST] / seconds["ccusage"])
    print(f"The first import takes as long as {passes} passes of ccusage, in {peak:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sessions", description=__doc__)
    parser.add_argument("--mb", type=float, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep the logs and peers here, to use them again")
    options = parser.parse_args()
    compare(options.rounds, options.mb, options.keep)


if __name__ == "__main__":
    main()

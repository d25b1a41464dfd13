"""The `runtally` command."""

import sys


def main() -> None:
    # The imports are inside, so that Ctrl-C during them is as quiet as at any later time.
    try:
        from runtally.cli.entry import run_command

        sys.exit(run_command(sys.argv[1:]))
    except KeyboardInterrupt:
        from runtally.cli.exit_status import INTERRUPTED

        sys.exit(INTERRUPTED)

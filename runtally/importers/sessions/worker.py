"""The process that `batches.read_batches` starts."""

import signal

from runtally import garbage
from runtally.importers.sessions.batches import serve_batches

if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    garbage.collect_new_objects_only()
    serve_batches()

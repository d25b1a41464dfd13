"""Where the parts of a page lead."""

from runtally.reports.outline import Part
from runtally_api.accounting.v1.spend_pb2 import SpendRow


class Links:
    """A static report leads nowhere. The dashboard answers with addresses."""

    def node(self, node_id: str, run_id: str = "", iteration: str = "") -> str | None:
        """`run_id` is given for the node of a sub-run."""
        return None

    def run(self, run_id: str) -> str | None:
        return None

    def spend_row(self, by: str, row: SpendRow) -> str | None:
        return None

    def part(self, part: Part) -> str | None:
        if part.node_id:
            return self.node(part.node_id, part.run_id, part.iteration)
        return self.run(part.run_id) if part.run_id else None


NO_LINKS = Links()

"""Where the parts of a page lead."""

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


NO_LINKS = Links()

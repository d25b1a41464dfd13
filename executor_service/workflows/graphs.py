"""Turns a plan into the graph that the engine runs, with the keys that all kinds share."""

from collections.abc import Mapping
from functools import partial

from executor_service.graph.model import Attempt, Control, Graph, Node, Step, Supersede, Work
from executor_service.graph.outcomes import Failed
from executor_service.nodes.checkout_guard import guarding_the_checkout
from executor_service.nodes.own_branch import on_its_own_branch
from executor_service.nodes.sessions import BEFORE_THE_GRAPH, Lineage
from executor_service.workflows.conditions import condition_of, supersedes_of
from executor_service.workflows.load import Load
from executor_service.workflows.plan import Plan
from executor_service.workflows.sites import BuiltGraph, NodeSite
from executor_service.workflows.wiring import Reader, Wiring
from service_kit.errors import InvalidArgument, NotFound


def build_graph(load: Load, plan: Plan, group: NodeSite | None = None) -> BuiltGraph:
    """`group` is the site of the node whose body this graph is."""
    wiring = Wiring(plan, load.problems, group.reader if group else None)
    lineage: Lineage | None = BEFORE_THE_GRAPH
    if not plan.layers:
        return BuiltGraph(Graph({}), wiring, lineage)
    readers = {name: Reader(wiring, node) for name, node in plan.nodes.items()}
    built: dict[str, tuple[NodeSite, Work | Control]] = {}
    for layer in plan.layers:
        if len(layer) > 1:
            lineage = None
        for name in layer:
            site = NodeSite(load, readers[name], lineage, group, build_graph)
            built[name] = site, _action(site)
            if name in wiring.providers and len(layer) == 1:
                lineage = Lineage(name, wiring.providers[name], lineage)
    # Before any node is made, since these add to what their checks wait for.
    supersedes = {
        name: supersedes_of(reader, readers)
        for name, reader in readers.items()
        if reader.node.spec.keys.superseded_by
    }
    wiring.check_orders()
    nodes = {name: _node(*built[name], supersedes, load.first_release) for name in plan.nodes}
    return BuiltGraph(Graph(nodes), wiring, lineage)


def _action(site: NodeSite) -> Work | Control:
    spec = site.node.spec
    try:
        action = spec.kind.build(spec.keys, site)
    except NotFound as error:
        site.warn(f"{error} (the node fails if it is reached)")
        return Work(partial(_fail, str(error)))
    except InvalidArgument as error:
        site.reader.wiring.problems.refuse(spec.location, error)
        return Work(partial(_fail, str(error)))
    if isinstance(action, Work) and site.outer_session:
        action = on_its_own_branch(action, site.node.id, site.outer_session)
    if isinstance(action, Work) and not getattr(spec.keys, "mutates_checkout", True):
        action = guarding_the_checkout(action)
    return action


def _node(
    site: NodeSite,
    action: Work | Control,
    supersedes: Mapping[str, tuple[Supersede, ...]],
    first_release: bool,
) -> Node:
    planned = site.node
    spec, keys = planned.spec, planned.spec.keys
    when = condition_of(site.reader) if keys.when is not None or planned.entrances else None
    node = Node(
        id=planned.id,
        kind=spec.kind_name,
        action=action,
        digest=site.digest,
        ledger_id=site.ledger_id,
        depends_on=planned.depends_on,
        reads=tuple(sorted(site.reader.waits_for.difference(planned.depends_on))),
        layer=planned.layer,
        trigger_rule=planned.trigger_rule,
        when=when,
        always_run=keys.always_run,
        superseded_by=supersedes.get(planned.id, ()),
        barrier=spec.kind.barrier,
        # Otherwise what followed a gate in a run of the first release would be paid for again.
        is_gate=not first_release and (spec.kind_name == "approval" or spec.kind.is_question(keys)),
        rerun_uncertain=site.reruns_uncertain,
        output_type=keys.output_type,
    )
    return site.listed(node)


async def _fail(error: str, _step: Step, _attempt: Attempt) -> Failed:
    return Failed(error)

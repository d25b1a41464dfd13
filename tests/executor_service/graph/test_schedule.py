from hypothesis import given
from hypothesis import strategies as st

from executor_service.graph.model import Graph, Node, Supersede
from executor_service.graph.schedule import Schedule


def node(name, **keys):
    return Node(name, "test", None, name, name, **keys)


def graph(*nodes):
    return Graph({each.id: each for each in nodes})


def ready(schedule):
    return [each.id for each in schedule.take_ready()]


@st.composite
def graphs(draw):
    nodes = []
    for number in range(draw(st.integers(1, 12))):
        above = draw(st.lists(st.sampled_from(nodes), max_size=3)) if nodes else []
        layer = max((each.layer + 1 for each in above), default=0)
        earlier = [each.id for each in nodes if each.layer < layer]
        reads = draw(st.lists(st.sampled_from(earlier), max_size=2)) if earlier else []
        keys = {"depends_on": tuple(each.id for each in above), "reads": tuple(reads)}
        nodes.append(node(f"n{number}", layer=layer, barrier=draw(st.booleans()), **keys))
    return graph(*nodes)


@given(graphs(), st.randoms(use_true_random=False))
def test_each_node_starts_once_and_as_soon_as_it_may(drawn, random):
    def may_start(candidate):
        barriers = [n.id for n in drawn.nodes.values() if n.barrier and n.layer < candidate.layer]
        return ended >= {*candidate.depends_on, *candidate.reads, *barriers}

    schedule, running, ended = Schedule(drawn), [], set()
    while running := running + ready(schedule):
        assert sorted([*running, *ended]) == sorted(
            n.id for n in drawn.nodes.values() if may_start(n)
        )
        ended.add(name := running.pop(random.randrange(len(running))))
        schedule.end(drawn.nodes[name])
    assert ended == set(drawn.nodes)


def test_a_held_node_waits_for_its_check():
    nodes = graph(node("review", superseded_by=(Supersede("tests"),)), node("tests"))
    schedule = Schedule(nodes, held=["review"])
    assert ready(schedule) == ["tests"]
    schedule.end(nodes.nodes["tests"])
    assert ready(schedule) == ["review"]
    schedule.release_held()
    assert ready(schedule) == []


def test_a_hold_that_can_never_end_is_released():
    first = node("a", superseded_by=(Supersede("b"),))
    schedule = Schedule(graph(first, node("b", superseded_by=(Supersede("a"),))), held=["a", "b"])
    assert ready(schedule) == []
    schedule.release_held()
    assert sorted(ready(schedule)) == ["a", "b"]

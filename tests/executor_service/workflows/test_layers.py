from itertools import pairwise, product

from hypothesis import given
from hypothesis import strategies as st

from executor_service.workflows.layers import connected_pairs, find_cycle, in_layers

NAMES = "abcdefg"
graphs = st.fixed_dictionaries(
    {name: st.lists(st.sampled_from(NAMES), max_size=3, unique=True) for name in NAMES}
)


def ancestors(graph, name):
    return {found for above in graph[name] for found in (above, *ancestors(graph, above))}


@given(graphs)
def test_layers_and_ancestry_agree_with_a_plain_search(edges):
    graph = {name: [above for above in edges[name] if above < name] for name in NAMES}
    layers = in_layers(graph)
    layer_of = {name: number for number, layer in enumerate(layers) for name in layer}
    for name in NAMES:
        assert layer_of[name] == 1 + max((layer_of[above] for above in graph[name]), default=-1)
    pairs = list(product(NAMES, NAMES))
    expected = {(upper, lower) for upper, lower in pairs if upper in ancestors(graph, lower)}
    assert connected_pairs(graph, layers, pairs) == expected


@given(graphs)
def test_what_has_no_layer_shows_a_real_cycle(edges):
    graph = {**edges, "a": ["g"], "g": ["a"]}
    cycle = find_cycle(graph, in_layers(graph))
    assert cycle[0] == cycle[-1]
    assert all(above in graph[name] for name, above in pairwise(cycle))

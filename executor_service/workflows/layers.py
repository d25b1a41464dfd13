"""The shape of a graph, in time and memory that grow with its edges. Nothing here recurses."""

from collections.abc import Collection, Mapping, Sequence

Dependencies = Mapping[str, Sequence[str]]


def in_layers(depends_on: Dependencies) -> list[list[str]]:
    """Each node comes one layer after its last dependency. Those on or below a cycle are absent."""
    dependants: dict[str, list[str]] = {name: [] for name in depends_on}
    for name, dependencies in depends_on.items():
        for dependency in dependencies:
            dependants[dependency].append(name)
    waiting = {name: len(dependencies) for name, dependencies in depends_on.items()}
    layers = [[name for name, count in waiting.items() if not count]]
    for layer in layers:
        following = []
        for name in layer:
            for dependant in dependants[name]:
                waiting[dependant] -= 1
                if not waiting[dependant]:
                    following.append(dependant)
        if following:
            layers.append(following)
    return layers


def find_cycle(depends_on: Dependencies, layers: Sequence[Sequence[str]]) -> list[str]:
    """A cycle among the nodes that `in_layers` left out; each depends on the next."""
    placed = {name for layer in layers for name in layer}
    name = next(name for name in depends_on if name not in placed)
    trail: dict[str, int] = {}
    while name not in trail:
        trail[name] = len(trail)
        name = next(dependency for dependency in depends_on[name] if dependency not in placed)
    return [*list(trail)[trail[name] :], name]


def connected_pairs(
    depends_on: Dependencies, layers: Sequence[Sequence[str]], pairs: Collection[tuple[str, str]]
) -> set[tuple[str, str]]:
    """Those of the (upper, lower) pairs in which lower depends on upper, however indirectly."""
    connected = {pair for pair in pairs if pair[0] in depends_on[pair[1]]}
    asked: dict[str, list[str]] = {}
    positions: dict[str, int] = {}
    for upper, lower in set(pairs) - connected:
        asked.setdefault(lower, []).append(upper)
        positions.setdefault(upper, len(positions))
    if not asked:
        return connected
    # A node hands its dependants one bit for each of the asked uppers that it is, or is below.
    last_reader = {d: name for layer in layers for name in layer for d in depends_on[name]}
    handed: dict[str, int] = {}
    for name in (name for layer in layers for name in layer):
        above = 0
        for dependency in depends_on[name]:
            above |= (handed.pop if last_reader[dependency] == name else handed.get)(dependency, 0)
        connected.update((u, name) for u in asked.get(name, ()) if above >> positions[u] & 1)
        if name in last_reader:
            handed[name] = above | 1 << positions[name] if name in positions else above
    return connected

"""Divides a GBNF grammar between llguidance's lexer and its parser, without changing its language.

The lexer is a hundred times faster, but knows no recursion, and is greedy: it ends a lexeme only where the next
character cannot continue one. So a node is *parsed* if it is recursive; or if it can join two characters at a place
where a parsed node can join them too; or if one of its children is parsed. All other nodes are lexed.

Those places are found on an automaton whose states are sets of character nodes. It ignores counts, and which call a
rule returns to, so it accepts too much, and errs toward parsing.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from common.grammars.gbnf import Grammar, Node

_MOST_WORK = 1_000_000  # transitions to look at, before every joint is left to the parser


def to_lark(grammar: Grammar) -> str:
    parsed = _parsed(grammar)
    bodies = {grammar.root, *(node.children[0] for node in grammar.nodes if node.kind == "call")}
    names = {
        node: f"rule{number}" if node in parsed else f"LEXEME{number}" for number, node in enumerate(grammar.nodes)
    }
    spelled: dict[Node, str] = {}
    lines = [f"start: {names[grammar.root]}"]
    for node in grammar.nodes:
        parts = {child: names[child] if node.kind == "call" else spelled[child] for child in node.children}
        lexed = [child for child in node.children if node in parsed and child not in parsed]
        # One lexeme for all of a choice's options, since the parser's work grows with their number.
        for group in [lexed] if lexed and node.kind == "choice" else ([child] for child in lexed):
            name = f"PART{len(lines)}"
            lines.append(f"{name}: {' | '.join(parts.pop(child) for child in group)}")
            parts[group[0]] = name
        spelled[node] = _spell(node, [parts[child] for child in node.children if child in parts])
        if node in bodies:
            lines.append(f"{names[node]}: {spelled[node]}")
    return "\n".join(lines)


def _spell(node: Node, parts: list[str]) -> str:
    match node.kind:
        case "empty":
            return '""'
        case "character":
            return "/[" + "".join(f"\\x{{{low:x}}}-\\x{{{stop - 1:x}}}" for low, stop in _whole(node)) + "]/"
        case "choice":
            return f"({' | '.join(parts)})"
        case "repeat":
            return f"({parts[0]}){{{node.counts[0]},{node.counts[1] or ''}}}"
    return " ".join(parts)


def _whole(node: Node) -> Iterable[tuple[int, int]]:
    """A complement's range may begin or end among the surrogates, which are no characters."""
    for low, stop in node.ranges:
        low = 0xE000 if low == 0xD800 else low
        stop = 0xD800 if stop == 0xE000 else stop
        if low < stop:
            yield low, stop


def _parsed(grammar: Grammar) -> set[Node]:
    parents = defaultdict(list)
    for node in grammar.nodes:
        for child in node.children:
            parents[child].append(node)
    # What is left when the leaves are peeled off, again and again, is recursive.
    unpeeled = {node: len(node.children) for node in grammar.nodes}
    peeled = [node for node in grammar.nodes if not node.children]
    for node in peeled:
        for parent in parents[node]:
            unpeeled[parent] -= 1
            if not unpeeled[parent]:
                peeled.append(parent)
    parsed = set(grammar.nodes).difference(peeled)
    if grammar.root not in parsed:
        return parsed

    rivals = defaultdict(list)
    for joints in _rival_joints(grammar):
        for joint in joints:
            rivals[joint].append(joints)
    pending = list(parsed)
    for node in pending:
        new = set(parents[node]).union(*rivals.pop(node, ())) - parsed
        parsed |= new
        pending += new
    return parsed


def _ends(grammar: Grammar) -> tuple[dict[Node, set[Node]], dict[Node, set[Node]]]:
    """The characters that each node can begin with, and end with."""
    first: dict[Node, set[Node]] = {node: {node} if node.kind == "character" else set() for node in grammar.nodes}
    last, optional = {node: set(characters) for node, characters in first.items()}, set[Node]()
    size = -1
    while size < (size := len(optional) + sum(map(len, (*first.values(), *last.values())))):
        for node in grammar.nodes:
            skippable = [child in optional for child in node.children]
            if node.kind == "empty" or node.counts[0] == 0 or (all if node.kind == "pair" else any)(skippable):
                optional.add(node)
            for index, child in enumerate(node.children):
                if node.kind != "pair" or index == 0 or skippable[0]:
                    first[node] |= first[child]
                if node.kind != "pair" or index == 1 or skippable[1]:
                    last[node] |= last[child]
    return first, last


def _rival_joints(grammar: Grammar) -> set[frozenset[Node]]:
    """Sets of pairs and repeats that can each join the same text to the same next character."""
    first, last = _ends(grammar)
    joints = [node for node in grammar.nodes if node.kind == "pair" or (node.kind == "repeat" and node.counts[1] != 1)]
    after = defaultdict(list)
    for joint in joints:
        for character in last[joint.children[0]]:
            after[character].append(joint)
    cuts = sorted({cut for node in grammar.nodes for bounds in node.ranges for cut in bounds})
    # Characters between two cuts are alike to the whole grammar.
    classes = {
        node: [
            index for low, stop in node.ranges for index in range(bisect.bisect(cuts, low), bisect.bisect(cuts, stop))
        ]
        for node in grammar.nodes
    }

    found: set[frozenset[Node]] = set()
    seen, work = set[frozenset[Node]](), 0
    states: list[list[tuple[Node | None, Node]]] = [[(None, grammar.root)]]  # joints, each with what it leads into
    for state in states:
        targets, rivals = defaultdict(set), defaultdict(set)
        for way, following in state:
            for character in first[following]:
                work += len(classes[character])
                for index in classes[character]:
                    targets[index].update(after[character])
                    rivals[index].update([way] if way else [])
            if work > _MOST_WORK:
                return {frozenset([grammar.root, *joints])}
        found.update(map(frozenset, rivals.values()))
        for ways in set(map(frozenset, targets.values())) - seen:
            seen.add(ways)
            states.append([(way, way.children[-1]) for way in ways])
    return found

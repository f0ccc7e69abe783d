"""Estimates of the work in a statement, from EXPLAIN (FORMAT JSON, VERBOSE).

A node's "Plan Rows" is what one process would get from one complete run of it, after its filter.
The rules are about rows examined in all. So the walk carries down how often each node runs, how
much of a run a LIMIT above lets happen, and how many processes share it.
"""

import json
import re
from typing import Any, Final

from pgwlm.sql.quoting import literal

EXPLAIN: Final = b"EXPLAIN (FORMAT JSON, VERBOSE) "
MAX_PLAN_BYTES: Final = 1 << 20

Node = dict[str, Any]
Relation = tuple[str, str]  # schema and name
Size = tuple[float, float]  # rows and bytes

_MEGABYTE: Final = 1 << 20
_PAGE: Final = 8192
_COST_OF_A_ROW: Final = 0.01  # the default cpu_tuple_cost
_MOST_LOOPS: Final = 1e30  # keeps the products finite
_JOINS: Final = ("Nested Loop", "Hash Join", "Merge Join")
_APPENDS: Final = ("Append", "Merge Append")
_READ_ALL_INPUT: Final = ("Sort", "Hash", "ModifyTable")
_LOOKUP_KEYS: Final = ("Index Cond", "Recheck Cond", "TID Cond")
_QUALIFIER: Final = re.compile(r'"((?:[^"]|"")+)"\.|(?<![\w$])([\w$]+)\.')


def read_plans(text: str) -> list[Node]:
    """The plans in EXPLAIN's answer: none for a utility, several where rewrite rules add some."""
    try:
        answer = json.loads(text) if len(text) <= MAX_PLAN_BYTES else []
    except (ValueError, RecursionError):
        return []
    return [each["Plan"] for each in answer if isinstance(each, dict) and "Plan" in each]


def scanned_relations(plans: list[Node]) -> list[Relation]:
    found = [_relation(node) for plan in plans for node in _subtree(plan)]
    return list({relation: None for relation in found if relation is not None})


def sizes_query(relations: list[Relation]) -> str:
    """A SELECT of one text value for `read_sizes`. No search_path changes what it means."""
    wanted = ", ".join(
        [
            f"({at}, {literal(schema)}, {literal(name)})"
            for at, (schema, name) in enumerate(relations)
        ]
    )
    return f"""
        SELECT pg_catalog.json_agg(pg_catalog.json_build_array(
            w.at, c.reltuples, c.relpages, pg_catalog.pg_relation_size(c.oid), ARRAY(
                SELECT attlen FROM pg_catalog.pg_attribute
                WHERE attrelid OPERATOR(pg_catalog.=) c.oid AND attnum OPERATOR(pg_catalog.>) 0
                  AND NOT attisdropped AND c.relpages OPERATOR(pg_catalog.=) 0)))
        FROM (VALUES {wanted}) w (at, schema, name),
             pg_catalog.pg_class c, pg_catalog.pg_namespace n
        WHERE c.relname OPERATOR(pg_catalog.=) w.name::pg_catalog.name
          AND c.relnamespace OPERATOR(pg_catalog.=) n.oid
          AND (n.nspname OPERATOR(pg_catalog.=) w.schema::pg_catalog.name
               OR w.schema OPERATOR(pg_catalog.=) 'pg_temp'
               AND n.oid OPERATOR(pg_catalog.=) pg_catalog.pg_my_temp_schema())"""


def read_sizes(relations: list[Relation], text: str) -> dict[Relation, Size]:
    """Scales the last ANALYZE to the size now, as the planner does, or guesses from the columns."""
    sizes: dict[Relation, Size] = {}
    for at, rows, pages, size, lengths in json.loads(text or "[]"):
        if pages > 0 and rows >= 0:
            rows_a_page = float(rows) / float(pages)
        else:
            rows_a_page = _PAGE / (28.0 + sum([n if n > 0 else 32 for n in lengths]))
        sizes[relations[at]] = (rows_a_page * float(size or 0) / _PAGE, float(size or 0))
    return sizes


class _Visit:
    def __init__(self, node: Node, loops: float, part: float, processes: float, step: int) -> None:
        self.node = node
        self.loops = min(loops, _MOST_LOOPS)  # how often it is started, by all processes together
        self.part = part  # of each run that happens
        self.processes = processes
        self.step = step  # the partitions of a table make one scan step

    def below(self, child: Node, loops: float, part: float) -> "_Visit":
        step = self.step if self.node["Node Type"] in _APPENDS else id(child)
        return _Visit(child, loops, part, self.processes, step)


class Estimate:
    def __init__(self, metrics: dict[str, float], table: str = "") -> None:
        self.metrics = metrics
        self.table = table  # of the largest scan; empty if that reads none, or several partitions

    def with_highest(self, other: "Estimate") -> "Estimate":
        mine, theirs = self.metrics, other.metrics
        scans_more = theirs.get("scan_row_count", -1.0) > mine.get("scan_row_count", -1.0)
        highest = {name: max(value, mine.get(name, value)) for name, value in theirs.items()}
        return Estimate({**mine, **highest}, other.table if scans_more else self.table)


def estimate(plans: list[Node], sizes: dict[Relation, Size]) -> Estimate:
    """The plan metrics. Row counts are those of the largest step, as in Redshift."""
    scans: dict[int, float] = {}
    tables: dict[int, str] = {}
    joined = looped = foreign_rows = foreign_bytes = read = 0.0
    visits = [_Visit(plan, 1.0, 1.0, 1.0, id(plan)) for plan in plans]
    while visits:
        visit = visits.pop()
        node, runs = visit.node, visit.loops * visit.part
        kind, rows = node["Node Type"], _rows(node) * runs
        if kind == "Foreign Scan":
            foreign_rows += rows
            file_size = float(node.get("Foreign File Size", 0))
            foreign_bytes += file_size * runs or rows * float(node["Plan Width"])
        elif kind in _JOINS:
            joined = max(joined, rows)
            if kind == "Nested Loop":
                looped = max(looped, _pairs(node) * runs)
        elif kind == "Function Scan" or _relation(node) is not None:
            rows, size = _scan(visit, sizes)
            scans[visit.step] = scans.get(visit.step, 0.0) + rows
            name = node.get("Relation Name", "")
            tables[visit.step] = name if tables.get(visit.step, name) == name else ""
            read += size
        visits.extend(_children(visit, rows))
    metrics = {
        "scan_row_count": float(round(max(scans.values(), default=0.0))),
        "join_row_count": float(round(joined)),
        "nested_loop_join_row_count": float(round(looped)),
        "spectrum_scan_row_count": float(round(foreign_rows)),
        "spectrum_scan_size_mb": foreign_bytes / _MEGABYTE,
        "query_blocks_read": read / _MEGABYTE,
        "query_cost": sum([_cost(plan) for plan in plans], 0.0),
    }
    return Estimate(metrics, tables[max(scans, key=lambda step: scans[step])] if scans else "")


def _scan(visit: _Visit, sizes: dict[Relation, Size]) -> tuple[float, float]:
    """The rows that a scan examines, before its filter, and the bytes that it touches."""
    node, runs = visit.node, visit.loops * visit.part
    kind, rows = node["Node Type"], _rows(node) * runs
    relation = _relation(node)
    if relation is None or relation not in sizes:
        return rows, 0.0
    table_rows, table_bytes = sizes[relation]
    passes = runs / visit.processes if node.get("Parallel Aware") else runs
    if kind == "Seq Scan" or (kind.startswith("Index") and "Index Cond" not in node):
        return table_rows * passes if "Filter" in node else rows, table_bytes * min(1.0, passes)
    if kind == "Bitmap Heap Scan":
        rows = max(rows, _rows(_input(node, "Outer")) * passes)
    return rows, min(table_bytes, _PAGE * min(rows, _cost(node) * runs))


def _pairs(loop: Node) -> float:
    """The pairs of rows that a nested loop compares, unless it looks its inner rows up."""
    outer, inner = _input(loop, "Outer"), _input(loop, "Inner")
    if _is_lookup(outer, inner):
        return 0.0
    pairs = _rows(outer) * _rows(inner)
    if loop.get("Join Type") in ("Semi", "Anti"):  # it stops at a match, which only the cost shows
        return min(pairs, _cost(loop) / _COST_OF_A_ROW)
    return pairs


def _is_lookup(outer: Node, inner: Node) -> bool:
    """An index join or a lateral function, which Redshift would not call a nested loop."""
    conditions: list[str] = []
    for node in _subtree(inner):
        conditions.extend([node[key] for key in _LOOKUP_KEYS if " = " in node.get(key, "")])
        conditions.append(node.get("Function Call", ""))
    found = _QUALIFIER.findall(" ".join(conditions))
    named = {quoted.replace('""', '"') or plain for quoted, plain in found}
    return bool(named) and any(node.get("Alias") in named for node in _subtree(outer))


def _children(visit: _Visit, examined: float) -> list[_Visit]:
    found: list[_Visit] = []
    for child in visit.node.get("Plans", []):
        role = child["Parent Relationship"]
        if role == "InitPlan":
            found.append(_Visit(child, 1.0, 1.0, 1.0, id(child)))
        elif role == "SubPlan":
            found.append(_repeated(visit, child, _subplan_runs(visit, child, examined)))
        else:
            found.append(_visit_input(visit, child))
    return found


def _visit_input(visit: _Visit, child: Node) -> _Visit:
    node, loops, part = visit.node, visit.loops, visit.part
    kind = node["Node Type"]
    if kind in _READ_ALL_INPUT or node.get("Strategy", "Sorted") != "Sorted":
        return visit.below(child, loops, 1.0)
    if kind == "Limit":
        return visit.below(child, loops, part * _limited_part(node, child))
    if kind == "Materialize":
        return visit.below(child, min(loops, visit.processes), part)
    if kind == "Nested Loop" and child["Parent Relationship"] == "Inner":
        return _repeated(visit, child, _rows(_input(node, "Outer")) * loops * part)
    if kind in ("Gather", "Gather Merge") and not node.get("Single Copy"):
        workers = float(node["Workers Planned"])
        processes = workers + max(0.0, 1 - 0.3 * workers)  # get_parallel_divisor() in costsize.c
        return _Visit(child, loops * processes, part, processes, id(child))
    shared = node.get("Parallel Aware") and kind in _APPENDS
    if shared and not any(each.get("Parallel Aware") for each in _subtree(child)):
        return _Visit(child, loops / visit.processes, part, 1.0, visit.step)
    return visit.below(child, loops, part)


def _repeated(visit: _Visit, child: Node, runs: float) -> _Visit:
    return visit.below(child, max(1.0, runs), min(1.0, runs))


def _limited_part(limit: Node, child: Node) -> float:
    """OFFSET shows only in the cost, and the cost of a few rows may round to nothing."""
    startup = float(child["Startup Cost"])
    by_cost = (_cost(limit) - startup) / max(_cost(child) - startup, _COST_OF_A_ROW)
    return min(1.0, max(by_cost, _rows(limit) / max(_rows(child), 1.0)))


def _subplan_runs(visit: _Visit, subplan: Node, examined: float) -> float:
    """How many complete runs its parent's cost leaves room for."""
    parent = visit.node
    hashed = re.compile(rf"hashed {re.escape(subplan['Subplan Name'])}\b")
    if any(hashed.search(str(value)) for key, value in parent.items() if key != "Plans"):
        return visit.processes
    inputs = [each for each in parent["Plans"] if each["Parent Relationship"] != "SubPlan"]
    own_cost = _cost(parent) - sum([_cost(each) for each in inputs], 0.0)
    runs = visit.loops * visit.part
    calls = max([examined] + [_rows(each) * runs for each in inputs])
    return max(0.0, min(calls, runs * own_cost / max(_cost(subplan), _COST_OF_A_ROW)))


def _subtree(top: Node) -> list[Node]:
    nodes = [top]
    for node in nodes:  # grows as it is walked
        nodes.extend(node.get("Plans", []))
    return nodes


def _input(node: Node, role: str) -> Node:
    children: list[Node] = node["Plans"]
    return {child["Parent Relationship"]: child for child in children}[role]


def _relation(node: Node) -> Relation | None:
    if "Relation Name" not in node or node["Node Type"] in ("ModifyTable", "Foreign Scan"):
        return None
    return node.get("Schema", ""), node["Relation Name"]


def _rows(node: Node) -> float:
    return float(node["Plan Rows"])


def _cost(node: Node) -> float:
    return float(node["Total Cost"])

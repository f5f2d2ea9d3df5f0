"""Rewrites the tables of docs/performance.md from JSON Lines files of benchmark results.

    python -m bench.tables benchmarks.jsonl [MORE.jsonl ...]

Between `<!-- table: NAME -->` and `<!-- end -->`, each machine has a table of its own, which its
records replace. A case that was measured twice on one machine shows the later record. The table
"comparisons" holds several benchmarks, so it keeps the rows that have no record.
"""

import argparse
import json
import re
from collections import defaultdict
from itertools import chain
from pathlib import Path

from bench.table_columns import COMPARISONS, PIVOTS, TABLES

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
MARKER = re.compile(r"(<!-- table: (\w+) -->\n)(.*?)(<!-- end -->)", re.S)
MACHINE_TABLE = re.compile(r"On (.*):\n\n(?:\|.*\n)+\n")


def format_value(value, metric):
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if metric == "eps" and value != round(value, 4):
        return f"{value * 255:g}/255"
    if metric.endswith("seconds"):
        factor, unit = (1, "s") if value >= 1 else (1e3, "ms")
        return f"{format_value(value * factor, '')} {unit}"
    if metric == "speedup":
        return f"{value:.2f}x" if value < 10 else f"{value:.0f}x"
    if abs(value) >= 100:
        return f"{value:.0f}"
    return f"{value:.4g}" if metric == "median" else f"{value:.3g}"


def format_cells(record, columns):
    cells = {}
    for title, path in columns.items():
        contender, metric = path.rsplit(".", 1)
        cells[title] = format_value(record["contenders"].get(contender, {}).get(metric), metric)
    return cells


def format_comparison(record):
    work, peer, peer_label, metric, metric_title = COMPARISONS[record["benchmark"]]
    case = {key: format_value(value, key) for key, value in record["case"].items()}
    columns = {"Time, ours": "ours.seconds", "Time, peer": f"{peer}.seconds"}
    times = format_cells(record, columns | {"Speed-up": f"{peer}.speedup"})
    columns = {"Ours": f"ours.{metric}", "Peer's": f"{peer}.{metric}"}
    cells = {"Work": work.format(**case), "Samples": case.get("samples", case.get("batch", ""))}
    cells |= {"Peer": peer_label, **times, "Strength": metric_title}
    return cells | format_cells(record, columns)


def collect_rows(records, benchmark):
    """Return machine -> case -> title -> cell."""
    machines = defaultdict(dict)
    for record in records:
        if record.get("benchmark") == benchmark:
            case = dict(record["case"])
            pivot = case.pop(PIVOTS.get(benchmark), None)
            columns = {title.format(pivot): path for title, path in TABLES[benchmark].items()}
            row = machines[record["machine"]].setdefault(json.dumps(case), {})
            row |= {k.replace("_", " ").capitalize(): format_value(v, k) for k, v in case.items()}
            row |= format_cells(record, columns)
    return machines


def collect_comparisons(records, previous_tables):
    """As `collect_rows`, starting from the rows of `previous_tables` (machine -> text)."""
    machines = defaultdict(dict)
    for machine, text in previous_tables.items():
        titles, *rows = (line.split(" | ") for line in re.findall(r"^\| (.*) \|$", text, re.M))
        machines[machine] = {row[0]: dict(zip(titles, row, strict=True)) for row in rows}
    for benchmark in COMPARISONS:
        for record in records:
            if record.get("benchmark") == benchmark:
                row = format_comparison(record)
                machines[record["machine"]][row["Work"]] = row
    return machines


def format_tables(records, name, previous_text=""):
    tables = {match[1]: match[0] for match in MACHINE_TABLE.finditer(previous_text)}
    is_shared = name == "comparisons"
    machines = collect_comparisons(records, tables) if is_shared else collect_rows(records, name)
    for machine, cases in machines.items():
        rows = list(cases.values())
        all_titles = dict.fromkeys(chain(max(rows, key=len), *rows))
        titles = [title for title in all_titles if any(row.get(title) for row in rows)]
        lines = [titles, *([row.get(title, "") for title in titles] for row in rows)]
        header, *body = (f"| {' | '.join(line)} |\n" for line in lines)
        tables[machine] = f"On {machine}:\n\n{header}{'|---' * len(titles)}|\n{''.join(body)}\n"
    return "".join(tables.values()) or "Not measured.\n"


def fill_tables(text, records):
    return MARKER.sub(
        lambda match: match[1] + format_tables(records, match[2], match[3]) + match[4], text
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.tables", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument(
        "--print",
        nargs="+",
        choices=[*TABLES, "comparisons"],
        metavar="NAME",
        help="and change no file",
    )
    options = parser.parse_args()
    lines = [line for path in options.results for line in path.read_text().splitlines()]
    records = [json.loads(line) for line in lines]
    if options.print:
        print(*(format_tables(records, name) for name in options.print), sep="")
    else:
        PAGE.write_text(fill_tables(PAGE.read_text("utf-8"), records), "utf-8")


if __name__ == "__main__":
    main()

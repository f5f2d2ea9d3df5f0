"""Rewrites the tables of docs/performance.md from JSON Lines files of benchmark results.

    python -m bench.tables benchmarks.jsonl [MORE.jsonl ...]

Between `<!-- table: NAME -->` and `<!-- end -->`, each machine has a table of its own, which its
records replace. A case that was measured twice on one machine shows the later record.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
MARKER = re.compile(r"(<!-- table: (\w+) -->\n)(.*?)(<!-- end -->)", re.S)
MACHINE_TABLE = re.compile(r"On (.*):\n\n(?:\|.*\n)+\n")


def define_speed_columns(peer, label):
    return {
        "Ours": "ours.seconds",
        label: f"{peer}.seconds",
        "Speed-up": f"{peer}.speedup",
    }


def define_pair_columns(metric, title, peer, label):
    return {f"{title}, ours": f"ours.{metric}", f"{title}, {label}": f"{peer}.{metric}"}


PGD_SPEED = define_speed_columns("torchattacks", "torchattacks")
EXPERT_SPEED = {"Speed-up over the expert": "expert.speedup"}
PGD_ACCURACY = define_pair_columns("accuracy", "Accuracy %", "torchattacks", "torchattacks")
AUTOATTACK = {
    **define_speed_columns("pyautoattack", "AutoAttack"),
    **define_pair_columns("accuracy", "Accuracy %", "pyautoattack", "AutoAttack"),
    **define_pair_columns("passes", "Passes", "pyautoattack", "AutoAttack"),
    "Gradients, ours": "ours.gradients",
    "Passes per survivor, ours": "ours.passes_per_survivor",
}
ZOO = {
    **define_pair_columns("survivors", "Survivors", "pyautoattack", "AutoAttack"),
    "Ours that AutoAttack broke": "ours.broken_by_peer",
    **define_pair_columns("passes", "Passes", "pyautoattack", "AutoAttack"),
    "Audited": "ours.audit_sample_count",
    "Fooled in the audit": "ours.audit_success_count",
}
DISTANCES = {
    **define_speed_columns("fmn", "FMN"),
    **define_pair_columns("median", "Median", "fmn", "FMN"),
    "Median, FAB": "fab.median",
}
STRENGTH = {
    "Accuracy %, ours": "ours.accuracy",
    "Accuracy %, full precision": "ours_full.accuracy",
    "Accuracy %, early stop": "ours_early_stop.accuracy",
    "Accuracy %, best peer": "best_peer.accuracy",
}
EXACTNESS = {"Largest error %": "ours.max_error_percent"}
UNIVERSAL = {
    **define_speed_columns("art", "ART"),
    **define_pair_columns("gradients", "Gradients", "art", "ART"),
    **define_pair_columns("success", "Success %", "art", "ART"),
    "Success %, random": "random.success",
}
# benchmark -> column title -> "contender.metric". The case's own fields come first.
TABLES = {
    "attacks": {"Precision": "ours.precision", **PGD_SPEED, **EXPERT_SPEED, **PGD_ACCURACY},
    "held_out_networks": PGD_SPEED | EXPERT_SPEED,
    "ablation": {"With": "with.seconds", "Without": "without.seconds", "Gain": "without.speedup"},
    "evaluation": {
        **AUTOATTACK,
        "Warm call": "ours.warm_seconds",
        "GPU busy %": "ours.busy_percent",
    },
    "pgd_training": define_speed_columns("handwritten", "Hand-written"),
    "small_models": {**PGD_SPEED, "Speed-up over foolbox": "foolbox.speedup", **PGD_ACCURACY},
    "verdicts": PGD_SPEED | PGD_ACCURACY,
    "peak_memory": define_pair_columns("peak_megabytes", "Peak MB", "torchattacks", "torchattacks"),
    "first_call": PGD_SPEED,
    "call_overhead": {"Whole attack": "whole.seconds", "Overhead %": "overhead.percent"},
    "probe_overhead": {
        "Evaluation": "whole.seconds",
        "Probe": "probe.seconds",
        "Probe %": "probe.percent",
    },
    "interfaces": {"Speed-up, `{}`": "torchattacks.speedup"},
    "features": {
        "First call": "ours.first_seconds",
        "Later calls": "ours.seconds",
        "Time over plain passes": "ours.overhead",
    },
    "engines": {f"`{name}`": f"{name}.seconds" for name in ("auto", "eager", "compile")},
    "tvm": {"TVM": "tvm.seconds", "Eager": "eager.seconds", "First call, TVM": "tvm.first_seconds"},
    "bandwidth": {
        **define_pair_columns("gigabytes_per_second", "GB/s", "torch.add", "`torch.add`"),
        "Ratio": "torch.add.speedup",
    },
    "step": {**define_speed_columns("eager", "Eager"), "`torch.compile`": "compiled.seconds"},
    "l2_step": define_speed_columns("eager", "Eager"),
    "l1_projection": define_speed_columns("pyautoattack", "Sorting"),
    "cascade": AUTOATTACK,
    "full_suite": AUTOATTACK,
    "without_peer": {
        "Time": "ours.seconds",
        "Accuracy %": "ours.accuracy",
        "Gradients": "ours.gradients",
        "Passes": "ours.passes",
    },
    "curve": {"Curve": "curve.seconds", "Over the costliest budget": "curve.cost_ratio"},
    "defenses": {
        "Accuracy %, ours": "ours.accuracy",
        "Ours with `straight_through`": "ours_straight_through.accuracy",
        "Square": "square.accuracy",
        "Straight-through PGD": "straight_through_pgd.accuracy",
        "EOT-PGD": "eot_pgd.accuracy",
    },
    "many_survivors": {
        **define_speed_columns("pyautoattack", "AutoAttack"),
        "Accuracy %, ours": "ours.accuracy",
        "Passes per survivor, ours": "ours.passes_per_survivor",
    },
    "label_only_distances": {
        **define_pair_columns("median", "Median", "hop_skip_jump", "HopSkipJump"),
        **define_pair_columns("queries", "Queries", "hop_skip_jump", "HopSkipJump"),
        **define_speed_columns("hop_skip_jump", "HopSkipJump"),
    },
    "zoo": ZOO,
    "zoo_total": define_pair_columns("survivors", "Survivors", "pyautoattack", "AutoAttack"),
    "zoo_trades": ZOO,
    "zoo_manifold": ZOO,
    "zoo_reversed_margin": define_pair_columns("survivors", "Survivors", "ours_bare", "bare"),
    "cifar_distances": DISTANCES,
    "photo_distances": DISTANCES,
    "l0_distances": {
        **define_speed_columns("sigma_zero", "Sigma-zero"),
        **define_pair_columns("mean", "Mean", "sigma_zero", "sigma-zero"),
        **define_pair_columns("median", "Median", "sigma_zero", "sigma-zero"),
    },
    "l0_evaluation": {
        **define_pair_columns("survivors", "Survivors", "sigma_zero", "sigma-zero"),
        "Time, ours": "ours.seconds",
        "Passes, ours": "ours.passes",
    },
    "l0_trained_model": {
        **define_pair_columns("survivors", "Survivors", "sparse_rs", "Sparse-RS"),
        "Survivors, `apgd` alone": "apgd.survivors",
        **define_speed_columns("sparse_rs", "Sparse-RS"),
    },
    "small_patches": {
        **define_pair_columns("survivors", "Survivors", "every_position", "every position"),
        **define_pair_columns("gradients", "Gradients", "every_position", "every position"),
        "Passes, ours": "ours.passes",
        **define_speed_columns("every_position", "Every position"),
    },
    "photo_patches": {
        "Survivors": "ours.survivors",
        "Gradients": "ours.gradients",
        "Time": "ours.seconds",
    },
    "universal_perturbation": UNIVERSAL,
    "universal_patch": {
        **UNIVERSAL,
        **define_pair_columns("transformed", "Transformed %", "art", "ART"),
        "Ours, half the gradients": "ours_half.seconds",
        "Success %, half": "ours_half.success",
    },
    "detr": {
        "Clean AP": "clean.ap",
        **define_pair_columns("ap", "AP", "art", "ART"),
        **define_speed_columns("art", "ART"),
    },
    "fastestdet": {"Clean AP": "clean.ap", "AP": "ours.ap", "Time": "ours.seconds"},
    "detection_patch": {
        "Recall %, clean": "clean.recall",
        **define_pair_columns("recall", "Recall %", "random", "random"),
        "Time": "ours.seconds",
    },
    "union": {
        **define_speed_columns("separate", "Three runs"),
        **define_pair_columns("accuracy", "Worst case %", "separate", "three runs"),
    },
    "exact_distances": EXACTNESS,
    "transfer": {
        **define_speed_columns("tifgsm", "TI-FGSM"),
        **define_pair_columns("resnet50", "ResNet-50 accuracy %", "tifgsm", "TI-FGSM"),
        **define_pair_columns("vit_s", "ViT-S accuracy %", "tifgsm", "TI-FGSM"),
    },
    "embedding": {
        **define_speed_columns("pgd", "Hand-written"),
        **define_pair_columns("cosine_similarity", "Cosine", "pgd", "hand-written"),
    },
    "segmentation": {
        **define_speed_columns("pgd", "Hand-written"),
        **define_pair_columns("accuracy", "Pixel accuracy %", "pgd", "hand-written"),
    },
    "training_step": PGD_SPEED,
    "trades": define_speed_columns("handwritten", "Hand-written"),
    "one_step_strength": STRENGTH,
    "ten_step_strength": STRENGTH,
    "pgd_strength": STRENGTH,
    "start_up": {
        "`import torch`": "import_torch.seconds",
        "Until the factory is called": "until_factory.seconds",
        "Whole run on 24 small images": "whole_run.seconds",
        "`--help`": "help.seconds",
    },
    "throughput": {
        "Library": "library.seconds",
        "Command": "command.seconds",
        "Command with start-up": "process.seconds",
    },
    "command_memory": {
        "Images, small run": "small.samples",
        "Peak MB, small run": "small.peak_megabytes",
        "Images, large run": "large.samples",
        "Peak MB, large run": "large.peak_megabytes",
    },
    "linear_curve": EXACTNESS,
    "diff": define_pair_columns("p_value", "p-value", "scipy", "SciPy"),
}
# benchmark -> the field of its case whose values become columns, through the titles' `{}`.
PIVOTS = {"interfaces": "interface"}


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
    cells = {
        key.replace("_", " ").capitalize(): format_value(value, key)
        for key, value in record["case"].items()
    }
    for title, path in columns.items():
        contender, metric = path.rsplit(".", 1)
        cells[title] = format_value(record["contenders"].get(contender, {}).get(metric), metric)
    return cells


def format_tables(records, benchmark, previous_text=""):
    machines = defaultdict(dict)
    for record in records:
        if record.get("benchmark") == benchmark:
            case = dict(record["case"])
            pivot = case.pop(PIVOTS.get(benchmark), None)
            columns = {title.format(pivot): path for title, path in TABLES[benchmark].items()}
            row = machines[record["machine"]].setdefault(json.dumps(case), {})
            row |= format_cells(record | {"case": case}, columns)
    tables = {match[1]: match[0] for match in MACHINE_TABLE.finditer(previous_text)}
    for machine, cases in machines.items():
        rows = list(cases.values())
        titles = [title for title in rows[0] if any(row.get(title) for row in rows)]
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
        "--print", nargs="+", choices=TABLES, metavar="NAME", help="and change no file"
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

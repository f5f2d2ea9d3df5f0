"""What the tables of bench.tables show of each benchmark."""

from typing import NamedTuple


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
    "small_models": {**PGD_SPEED, "Speed-up over foolbox": "foolbox.speedup", **PGD_ACCURACY},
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
    "cascade": AUTOATTACK,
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
    "zoo": ZOO,
    "zoo_total": define_pair_columns("survivors", "Survivors", "pyautoattack", "AutoAttack"),
    "zoo_trades": ZOO,
    "zoo_manifold": ZOO,
    "zoo_reversed_margin": define_pair_columns("survivors", "Survivors", "ours_bare", "bare"),
    "photo_distances": DISTANCES,
    "l0_evaluation": {
        **define_pair_columns("survivors", "Survivors", "sigma_zero", "sigma-zero"),
        "Time, ours": "ours.seconds",
        "Passes, ours": "ours.passes",
    },
    "photo_patches": {
        "Survivors": "ours.survivors",
        "Gradients": "ours.gradients",
        "Time": "ours.seconds",
    },
    "fastestdet": {"Clean AP": "clean.ap", "AP": "ours.ap", "Time": "ours.seconds"},
    "detection_patch": {
        "Recall %, clean": "clean.recall",
        **define_pair_columns("recall", "Recall %", "random", "random"),
        "Time": "ours.seconds",
    },
    "exact_distances": EXACTNESS,
    "transfer": {
        **define_speed_columns("tifgsm", "TI-FGSM"),
        **define_pair_columns("resnet50", "ResNet-50 accuracy %", "tifgsm", "TI-FGSM"),
        **define_pair_columns("vit_s", "ViT-S accuracy %", "tifgsm", "TI-FGSM"),
    },
    "training_step": PGD_SPEED,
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


class Comparison(NamedTuple):
    """A benchmark whose cases are rows of the table "comparisons"."""

    work: str  # Formatted with the case's fields.
    peer: str
    peer_label: str
    metric: str = ""
    metric_title: str = ""


SURVIVORS, MEDIAN = ("survivors", "Survivors"), ("median", "Median distance")
ACCURACY, SUCCESS = ("accuracy", "Accuracy %"), ("success", "Success % (higher)")
HANDWRITTEN = "handwritten", "Hand-written"
COMPARISONS = {
    "full_suite": Comparison(
        "Full suite, {network}, {split}, {norm}", "pyautoattack", "AutoAttack", *ACCURACY
    ),
    "union": Comparison("Three norms, {network}", "separate", "Three calls", *ACCURACY),
    "verdicts": Comparison("Early stop, {network}", "torchattacks", "torchattacks", *ACCURACY),
    "cifar_distances": Comparison("Smallest {norm}, {network}", "fmn", "FMN", *MEDIAN),
    "l0_distances": Comparison(
        "Smallest l0, {network}", "sigma_zero", "Sigma-zero", "mean", "Mean distance"
    ),
    "label_only_distances": Comparison(
        "Labels only, {norm}, {network}", "hop_skip_jump", "HopSkipJump", *MEDIAN
    ),
    "l0_trained_model": Comparison(
        "{eps} pixels, {training_steps}-step training", "sparse_rs", "Sparse-RS", *SURVIVORS
    ),
    "small_patches": Comparison(
        "Patch of {side}x{side}, {network}", "every_position", "Every position", *SURVIVORS
    ),
    "universal_perturbation": Comparison("Universal {eps}, {network}", "art", "ART", *SUCCESS),
    "universal_patch": Comparison("Universal patch of {side}x{side}", "art", "ART", *SUCCESS),
    "detr": Comparison("Detection, {network}", "art", "ART", "ap", "AP %"),
    "embedding": Comparison(
        "Embedding, {network}", "pgd", "Hand-written", "cosine_similarity", "Cosine"
    ),
    "segmentation": Comparison("Segmentation", "pgd", "Hand-written", *ACCURACY),
    "pgd_training": Comparison("Training step", *HANDWRITTEN),
    "trades": Comparison("TRADES step", *HANDWRITTEN),
    "l1_projection": Comparison("L1 projection, {elements} elements", "pyautoattack", "AutoAttack"),
}

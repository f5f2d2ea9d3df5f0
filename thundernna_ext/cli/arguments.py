"""The command line's grammar. Imports nothing slow."""

import math
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

METHODS = (
    "cascade, autoattack, thundernna, fgsm, pgd, cosine_pgd, second_order, apgd, apgd_targeted, "
    "square, fab, decision or transfer"
)
NORMS = "linf, l2, l1, l0 (values), l0_pixel (pixels) or patch (the side of a square)"
DEMO_BUDGETS = [levels / 255 for levels in (1, 2, 4)]
# The values that a command has for the options that it does not offer.
IMPLICIT_VALUES: dict[str, Any] = {
    **dict.fromkeys(["labels", "classes", "mean", "std", "size", "split", "bit_depth", "target"]),
    **dict.fromkeys(["method", "loss", "steps", "step_size", "restarts", "early_stop"]),
    **dict.fromkeys(["max_queries", "checkpoint", "resize", "fail_under_clean"]),
    **dict.fromkeys(["score_threshold", "nms_threshold"]),
    "surrogate": [],
    "norm": "linf",
    "model_output": None,
    "fail_under": None,
    "threat": None,
    "transfer_to": [],
    "save_images": False,
    "no_examples": False,
}


class _StoreOnce(Action):
    """argparse's default action silently keeps the last of several values."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None
    ) -> None:
        given = vars(namespace).setdefault("given_options", set())
        if self.dest in given:
            remedy = (
                "list all its values after one flag" if self.nargs in ("+", "*") else "keep one"
            )
            raise ArgumentError(self, f"given more than once; {remedy}")
        given.add(self.dest)
        setattr(namespace, self.dest, values)


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(
        prog="thundernna", description="Attack an image classifier and report its robustness."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, text: str) -> ArgumentParser:
        command = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        command.register("action", None, _StoreOnce)
        if name not in ("demo", "diff"):
            _add_input_options(command)
        _add_output_options(command, is_required=name != "demo")
        if name != "diff":
            _add_runtime_options(command)
        return command

    demo = add_command("demo", "evaluate a pretrained model on a few bundled photos")
    demo.add_argument("--model", default="timm:resnet18.tv_in1k", help="default: %(default)s")
    demo.set_defaults(eps=DEMO_BUDGETS, no_labels=True)

    attack = add_command("attack", "save an adversarial copy of every image")
    add = attack.add_argument
    add("--eps", type=parse_budget, nargs=1, required=True, help="budget, as in 4/255")
    add("--target", metavar="CLASS", help="the class to reach, by index, name or id")
    add("--transfer-to", nargs="+", action="extend", default=[], metavar="MODEL",
        help="also classify the adversarial images with these models")  # fmt: skip
    _add_attack_options(attack, "thundernna")

    evaluate = add_command("evaluate", "measure robust accuracy")
    add = evaluate.add_argument
    add("--eps", type=parse_budget, nargs="+",
        help="budgets, as in 1/255 4/255; default: find each image's smallest")  # fmt: skip
    add("--threat", type=parse_threats, nargs="+", metavar="NORM:EPS",
        help="several norms in one run, and each image's worst case: linf:8/255 l2:0.5 patch:5; "
        "replaces --norm and --eps")  # fmt: skip
    add("--fail-under", type=parse_accuracy, nargs="+", metavar="ACCURACY",
        help="exit with status 1 below these accuracies, one in 0..1 for each budget or threat; "
        "with --threat, a single or an extra last one is for the worst case")  # fmt: skip
    add("--fail-under-clean", type=parse_accuracy, metavar="ACCURACY",
        help="exit with status 1 below this clean accuracy")  # fmt: skip
    add("--save-images", action="store_true", help="keep the adversarial inputs as .npy files")
    add = evaluate.add_argument_group("detectors").add_argument
    add("--score-threshold", type=_parse_fraction, metavar="SCORE",
        help="of a confident detection: 0.5")  # fmt: skip
    add("--nms-threshold", type=_parse_fraction, metavar="IOU",
        help="for a model that returns candidates before suppression: 0.45")  # fmt: skip
    _add_attack_options(evaluate, None)

    universal = add_command("universal", "fit one perturbation or patch to all the images")
    add = universal.add_argument
    add("--eps", type=parse_budget, required=True, help="budget, as in 10/255, or the patch's side")
    add("--norm", default="linf", help="linf (the default), l2 or patch")
    add("--target", metavar="CLASS", help="the class to reach, by index, name or id")
    add("--epochs", type=parse_count, help="passes over the images that it is fitted on")
    add("--holdout", type=_parse_fraction, default=0.2, metavar="FRACTION",
        help="of the images, left out of the fit and scored: %(default)s")  # fmt: skip

    diff = add_command("diff", "compare two runs on the same images")
    diff.add_argument("before", type=Path, help="the output directory of the baseline run")
    diff.add_argument("after", type=Path, help="the output directory of the run to compare")
    diff.add_argument("--fail-on-regression", action="store_true",
                      help="exit with status 1 if accuracy fell significantly")  # fmt: skip

    compare = add_command("compare", "run the paper's four attacks side by side")
    for flag, default, text in (
        ("--eps", "0.25/255 1/255 4/255", "budgets in pixels"),
        ("--normalized-eps", "0.1 0.2 0.3 0.4 0.5", "budgets in the model's normalized space"),
    ):
        values = [parse_budget(word) for word in default.split()]
        compare.add_argument(
            flag, type=parse_budget, nargs="*", default=values, help=f"{text}: {default}"
        )
    arguments = Namespace(**IMPLICIT_VALUES | vars(parser.parse_args(argv)))
    if arguments.threat:
        if names := sorted(arguments.given_options & {"eps", "norm"}):
            evaluate.error(f"--threat holds the norms and their budgets; leave out --{names[0]}")
        arguments.threat, arguments.norm = list(chain.from_iterable(arguments.threat)), None
    return arguments


def _add_input_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "images", type=Path, help="a directory of images or of class directories, or an .npz file"
    )
    add = parser.add_argument_group("images").add_argument
    add("--split", help="which arrays of an .npz file: 'train' for x_train; default: test")
    add("--bit-depth", type=parse_count, help="significant bits in files that declare none")
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, help="timm:NAME, torchvision:NAME, hf:NAME or file.py:factory")
    add("--checkpoint", type=Path, metavar="FILE", help="weights for a timm or torchvision model")
    add("--mean", type=float, nargs="+", help="normalization, instead of the model's own")
    add("--std", type=float, nargs="+", help="required with --mean")
    add("--size", type=parse_count, help="side of the square input, instead of the model's own")
    add("--resize", type=parse_count, help="resize the short side to this, then crop to --size")
    add("--model-output", choices=("logits", "probabilities", "labels"), help="default: detected")
    add("--classes", type=Path, metavar="FILE", help="class names, one a line, in logit order")
    add = parser.add_argument_group("labels").add_mutually_exclusive_group().add_argument
    add("--labels", type=Path, metavar="FILE",
        help="a table with the columns file and label, or COCO annotations in JSON")  # fmt: skip
    add("--no-labels", action="store_true", help="use the clean predictions as labels")


def _add_output_options(parser: ArgumentParser, is_required: bool) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, metavar="DIR", required=is_required, help="the output directory")
    add("--overwrite", action="store_true", help="start afresh and replace earlier results")
    add("--no-examples", action="store_true", help="keep pictures and file names out of the report")
    add("--debug", action="store_true", help="show the traceback of an error")


def _add_runtime_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("runtime").add_argument
    add("--device", help="default: a GPU when there is one")
    add("--batch-size", type=parse_count, help="images attacked and saved at a time")
    add("--seed", type=int, default=0, help="for random starts: %(default)s")
    add("--precision", choices=("auto", "full"), default="auto", help="of the gradients")
    add("--engine", default="auto", help="auto, eager, fused, compile or tvm")


def _add_attack_options(parser: ArgumentParser, method: str | None) -> None:
    add = parser.add_argument_group("attack").add_argument
    add("--method", default=method, help=f"{METHODS}; default: {method or 'cascade'}")
    add("--norm", type=str.lower, default="linf", help=f"{NORMS}; default: linf")
    add("--loss", help="ce, margin or dlr; for a detector miss, hide, mislabel or fabricate")
    add("--steps", type=parse_count)
    add("--step-size", type=parse_budget)
    add("--restarts", type=parse_count)
    add("--surrogate", nargs="+", action="extend", default=[], metavar="MODEL",
        help="take gradients from these models; --model confirms every success")  # fmt: skip
    add("--max-queries", type=parse_count, help="the most passes of --model for each image")
    add("--early-stop", action="store_true", default=None, help="stop an image once it is fooled")


def parse_budget(text: str) -> float:
    """Parse a number or a fraction, such as 0.3 or 0.25/255."""
    value = _parse_fraction(text)
    if not 0 <= value < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a budget; write it as 4/255 or 0.03")
    return value


def parse_threats(text: str) -> list[tuple[str, float]]:
    """Parse NORM:EPS, or several between commas or spaces. The job validates the norms."""
    threats = []
    for word in text.replace(",", " ").split() or [text]:
        norm, _, budget = word.partition(":")
        if not norm or not 0 <= (eps := _parse_fraction(budget)) < math.inf:
            raise ArgumentTypeError(
                f"{text!r} is not NORM:EPS; write it as linf:8/255, l2:0.5 or patch:5"
            )
        threats.append((norm.lower(), eps))
    return threats


def parse_accuracy(text: str) -> float:
    value = _parse_fraction(text)
    if not 0 <= value <= 1:
        raise ArgumentTypeError(f"{text!r} is not an accuracy in 0..1; write 45 percent as 0.45")
    return value


def _parse_fraction(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        return math.nan


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not an integer of 1 or more")
    return int(text)

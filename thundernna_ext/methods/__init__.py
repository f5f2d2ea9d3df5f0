"""The step rules. A new one is a subclass of `Method` and an entry in `METHODS`."""

from .apgd import Apgd, TargetedApgd
from .base import Method
from .decision import Decision
from .fab import Fab
from .gradient_ascent import CosinePgd, Fgsm, Pgd, Thundernna
from .second_order import SecondOrder
from .square import Square
from .transfer import Transfer

METHODS: dict[str, type[Method]] = {
    "thundernna": Thundernna,
    "fgsm": Fgsm,
    "pgd": Pgd,
    "cosine_pgd": CosinePgd,
    "second_order": SecondOrder,
    "apgd": Apgd,
    "apgd_targeted": TargetedApgd,
    "fab": Fab,
    "square": Square,
    "decision": Decision,
    "transfer": Transfer,
}

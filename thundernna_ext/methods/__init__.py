"""The step rules. A new one is a subclass of `Method` and an entry in `METHODS`."""

from ..core.options import AttackOptions
from ..core.threat_models.patch import PatchThreatModel
from .apgd import Apgd, TargetedApgd
from .base import Method
from .decision import Decision
from .fab import Fab
from .gradient_ascent import CosinePgd, Fgsm, Pgd, Thundernna
from .patch_ascent import PatchAscent
from .second_order import SecondOrder
from .sparse_ascent import MIN_STEPS_TO_SHRINK, ShrinkingSparseAscent, SparseAscent
from .square import Square
from .support_search import PatchSearch, SparseSearch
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


def select_method(options: AttackOptions) -> type[Method]:
    """The class that implements `options.method` under `options.norm`. A discrete norm has one
    gradient method and one random search."""
    method, threat_model = METHODS[options.method], options.threat_model_type
    if not threat_model.is_discrete:
        return method.select_variant(options)
    if issubclass(threat_model, PatchThreatModel):
        return PatchAscent if method.gradient_passes_per_step else PatchSearch
    if not method.gradient_passes_per_step:
        return SparseSearch
    should_shrink = options.random_start and options.steps >= MIN_STEPS_TO_SHRINK
    return ShrinkingSparseAscent if should_shrink else SparseAscent

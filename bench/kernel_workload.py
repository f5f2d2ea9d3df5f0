"""Launches the kernels on small, odd-sized inputs: `python -m bench.kernel_workload DEVICE`.

bench.validate_gpu runs it under compute-sanitizer.
"""

import itertools
import sys

import torch
from torch import nn

import thundernna_ext
from bench import checks, networks
from tests import assets

NORM_BUDGETS = {"linf": 4 / 255, "l2": 0.5, "l1": 6.0}
ALL_BUDGETS = NORM_BUDGETS | {"l0": 7, "l0_pixel": 5, "patch": 4}
METHOD_NORMS = {
    "pgd": NORM_BUDGETS,
    "apgd": ALL_BUDGETS,
    "fab": NORM_BUDGETS,
    "square": ALL_BUDGETS,
    "decision": ["linf", "l2"],
}


def launch_step_kernels(device):
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    layouts = [torch.contiguous_format, torch.channels_last]
    shapes = [(3, 3, 8, 16), (2, 3, 67, 71)]
    for dtype, layout, shape, norm in itertools.product(dtypes, layouts, shapes, ["linf", "l2"]):
        x = torch.rand(shape, device=device).to(dtype, memory_format=layout)
        eps = NORM_BUDGETS[norm]
        for mask in (None, x > 0.5):
            stepped = thundernna_ext.ops.step(x, torch.randn_like(x), eps=eps, norm=norm, mask=mask)
            checks.assert_within_budget(stepped, x, eps, norm)


def launch_attack_kernels(device):
    images = torch.rand(3, 3, 33, 35, device=device)
    model = assets.create_small_cnn(classes=3).to(device)
    for method, norms in METHOD_NORMS.items():
        for norm in norms:
            eps, options = ALL_BUDGETS[norm], {"method": method, "steps": 2, "engine": "eager"}
            adversarial = thundernna_ext.attack(model, images, eps=eps, norm=norm, **options)
            checks.assert_within_budget(adversarial, images, eps, norm)
    segmenter = nn.Conv2d(3, 5, 3, padding=1).to(device)
    adversarial = thundernna_ext.attack(segmenter, images, eps=4 / 255, task="segmentation")
    checks.assert_within_budget(adversarial, images, 4 / 255)
    mixer = nn.Sequential(
        nn.Flatten(2), nn.Linear(1155, 48), nn.LayerNorm(48), nn.GELU(), nn.Flatten()
    )
    for network in (model, mixer.to(device), networks.create_wide_resnet(10, 1).to(device).eval()):
        adversarial = thundernna_ext.attack(network, images, eps=4 / 255, engine="fused")
        checks.assert_within_budget(adversarial, images, 4 / 255)


def launch_kernels(device):
    torch.manual_seed(0)
    launch_step_kernels(device)
    launch_attack_kernels(device)


if __name__ == "__main__":
    launch_kernels(sys.argv[1])

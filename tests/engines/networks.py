"""Small networks that cover the layers of common architectures."""

import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional

from tests.assets import PreActivationBlock


class SharedLayerNetwork(nn.Module):
    """Reuses layers and their outputs, writes in place and relies on the memory layout."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 16, 5, 3, 1), nn.Conv2d(16, 16, 3, 1, 2, 2, groups=4)
        self.norm, self.head = nn.BatchNorm2d(16), nn.Linear(16 * 25, 7)
        self.register_buffer("mean", torch.rand(3, 1, 1))

    def forward(self, x):
        raw = self.stem(x.sub_(self.mean) / 0.5)
        x = functional.relu(self.norm(raw)) + raw
        y = self.conv(x)
        y += self.norm(self.conv(x))
        x = functional.max_pool2d(y.relu_(), 2) * functional.avg_pool2d(y + y, 2)
        return self.head(x.view(len(x), -1))


def create_conv1d_network():
    return nn.Sequential(
        *(nn.Flatten(2), nn.Conv1d(3, 8, 5, 2, 2), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(4)),
        *(nn.Conv1d(8, 4, 3, padding="same"), nn.Flatten(), nn.Linear(512, 16), nn.BatchNorm1d(16)),
        *(nn.ReLU(), nn.Dropout(), nn.Linear(16, 5)),
    )


def create_pre_activation_network():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), PreActivationBlock(16, 32, 2, nn.SiLU(inplace=True))),
        *(PreActivationBlock(32, 32, 1, nn.SiLU()), PreActivationBlock(32, 48, 2)),
        *(nn.BatchNorm2d(48), nn.GELU("tanh"), nn.AvgPool2d(4), nn.Flatten(), nn.Linear(192, 10)),
    )


NETWORKS = {
    "pre_activation": create_pre_activation_network,
    "shared_layers": SharedLayerNetwork,
    "conv1d": create_conv1d_network,
    "resnet": torchvision.models.resnet18,
    "mobilenet": lambda: torchvision.models.mobilenet_v3_small(num_classes=9),
    "densenet": lambda: torchvision.models.DenseNet(8, (2, 2), 16),
    "attention": lambda: torchvision.models.VisionTransformer(32, 8, 1, 2, 16, 32),
    "convnext": lambda: timm.create_model("test_convnext", ls_init_value=0.5),
    "standardised": lambda: timm.create_model("test_nfnet"),
    "vit": lambda: timm.create_model("test_vit", img_size=32),
}


def create_network(name, device):
    """Perturbs the weights, since some layers start at zero and batch norm as the identity."""
    torch.manual_seed(0)
    model = NETWORKS[name]()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight)
        for _ in range(30 if name == "mobilenet" else 3):
            model(torch.rand(8, 3, 32, 32))
    return model.eval().to(device)

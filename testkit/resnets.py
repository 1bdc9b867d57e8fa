"""ResNets with 1,000 outputs and random weights, as transformers builds them."""

import torch
from torch import nn

SIZES = {
    18: {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]},
    50: {"layer_type": "bottleneck", "depths": [3, 4, 6, 3], "hidden_sizes": [256, 512, 1024, 2048]},
    "thin 50": {"layer_type": "bottleneck", "depths": [3, 4, 6, 3], "hidden_sizes": [4] * 4, "embedding_size": 4},
}


class Logits(nn.Module):
    def __init__(self, classifier):
        super().__init__()
        self.classifier = classifier

    def forward(self, images):
        return self.classifier(images).logits


def resnet(size):
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    return Logits(ResNetForImageClassification(ResNetConfig(num_labels=1000, **SIZES[size]))).eval()

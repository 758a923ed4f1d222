"""An adapter of your own: LoRA-XS, which trains a small matrix between fixed singular vectors.

curlora run demo --set 'methods=[lora, {adapter: examples/own_adapter.py:Core, size: 16}]'
"""

import torch

import curlora


class Core(curlora.LayerUpdate):
    def __init__(self, weight, size=8):
        super().__init__()
        u, s, v = torch.svd_lowrank(weight, size)  # `weight` is (outputs, inputs)
        self.register_buffer("down", v * s)
        self.register_buffer("up", u.T)
        self.core = torch.nn.Parameter(torch.zeros(size, size))

    def forward(self, x):
        return x @ self.down @ self.core @ self.up

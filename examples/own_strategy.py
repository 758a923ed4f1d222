"""A strategy of your own: pull the adapter toward where the last task left it.

curlora run demo --set 'methods=[lora, {adapter: lora, strategy: examples/own_strategy.py:Pull}]'
"""

from dataclasses import dataclass

import torch

import curlora


@dataclass
class Pull(curlora.Strategy):
    """An L2 penalty with one weight for all parameters: EWC without the Fisher information."""

    weight: float = 1.0  # set with `{name: own_strategy.py:Pull, weight: 0.1}`, or sweep it

    def after_stage(self, learner, tasks):
        # What goes into `self.state` is saved with the run, so resuming and appending just work.
        for name, parameter in learner.adapter.parameters().items():
            self.state[name] = parameter.detach().clone()

    def losses(self, learner, batch):
        if not self.state:
            return {}
        distances = [
            (parameter - self.state[name].to(parameter.device)).square().sum()
            for name, parameter in learner.adapter.parameters().items()
        ]
        return {"pull": self.weight * torch.stack(distances).sum()}

"""All tasks at once: the usual ceiling for continual learning."""

from collections.abc import Sequence

from curlora.methods.strategies.base import Strategy


class Joint(Strategy):
    def stages(self, tasks: Sequence[str]) -> list[list[str]]:
        return [list(tasks)]

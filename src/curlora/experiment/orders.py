"""The orders in which the tasks are trained."""

import math
import random
from itertools import permutations

from curlora.experiment.document import Document
from curlora.experiment.variants import refuse_large_grid


def task_orders(
    document: Document, orders: str | int | list[list[str]], tasks: list[str], seed: int
) -> list[tuple[str, ...]]:
    """For `all` or a number, the order as written comes first."""
    if isinstance(orders, list):
        for index, order in enumerate(orders):
            if sorted(order) != sorted(tasks):
                raise document.error(
                    ("orders", index), f"should name each trained task once: {', '.join(tasks)}."
                )
            if order in orders[:index]:
                raise document.error(("orders", index), "is there twice. Remove one.")
        return [tuple(order) for order in orders]
    possible = math.factorial(len(tasks))
    count = possible if isinstance(orders, str) else orders
    if count > possible:
        raise document.error(("orders",), f"{len(tasks)} tasks have only {possible}. Lower it.")
    refuse_large_grid(document, count)
    if isinstance(orders, str):
        return list(permutations(tasks))
    found, draw = {tuple(tasks): None}, random.Random(seed)
    while len(found) < count:
        found.setdefault(tuple(draw.sample(tasks, len(tasks))))
    return list(found)

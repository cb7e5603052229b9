"""The load as a seed fixes it, with the producer's own record of each job."""

import random
from dataclasses import dataclass, field
from typing import Any

from app.wire import Job

# Jobs a second, so that a larger run needs no more slots. All the rest are quick.
RATES = {"slow": 3, "file": 2, "program": 2, "once": 2, "flaky": 3, "blocking": 1, "chain": 3}
CHAIN_STEPS = 2  # After the first.
SECONDS = {"slow": (1.1, 2), "file": (0, 1.3), "program": (0, 0.6), "once": (0, 1.5)}


@dataclass(slots=True)
class Order:
    key: str
    type: str
    payload: dict[str, Any]
    source_bytes: int = 0
    cancel_after_s: float | None = None
    chain: bool = False
    notify: bool = False
    retry: bool = False  # By hand, once, if it fails or is cancelled.

    ids: set[int] = field(default_factory=set)  # Each that was acknowledged for the key.
    retries_sent: int = 0  # Over one if an answer was lost: each may yet be carried out.
    retried: Job | None = None  # The end that it was retried from.
    seen: Job | None = None  # Its end as first seen, since the last retry by hand.
    final: Job | None = None
    output_is_right: bool = False

    def source(self) -> bytes:
        return random.Random(self.key).randbytes(self.source_bytes)


def make_orders(rng: random.Random, count: int, seconds: float) -> list[Order]:
    weights = {**RATES, "quick": max(count / seconds - sum(RATES.values()), 5)}
    orders = []
    for number, kind in enumerate(rng.choices(list(weights), list(weights.values()), k=count)):
        order = Order(f"k{number}", f"chaos.{kind}", {"key": f"k{number}"})
        order.notify = kind != "quick" or number % 20 == 0
        if kind == "chain":
            order.type, order.chain = "chaos.quick", True
            orders.append(order)
            continue
        if kind == "flaky":
            order.payload["failures"] = rng.choice((1, 1, 2, 3))
        elif kind != "quick":
            order.payload["seconds"] = round(rng.uniform(*SECONDS.get(kind, (0, 0.2))), 2)
        if kind == "file":
            order.source_bytes = int(10 ** rng.uniform(1, 6))
        if rng.random() < {"quick": 0.002, "once": 0.3}.get(kind, 0.08):
            order.cancel_after_s = rng.uniform(0, order.payload.get("seconds", 0))
        order.retry = rng.random() < 0.6
        orders.append(order)
    return orders

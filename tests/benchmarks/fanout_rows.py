"""The items of the fan-out benchmarks, which every worker passes through the sandbox."""

from dataclasses import dataclass

from pydantic import BaseModel


@dataclass
class Row:
    id: int
    name: str
    price: float


class Model(BaseModel):
    id: int
    name: str
    price: float


def make_rows(kind, numbers):
    return [kind(id=n, name=f"row {n}", price=float(n)) for n in numbers]

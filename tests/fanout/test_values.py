"""The shortcuts past temporalio's converters cannot be told from the converters themselves."""

import gc
import json
import subprocess
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, NewType, TypeVar
from uuid import UUID

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from temporalio import converter as temporal
from temporalio.api.common.v1 import Payload, WorkflowType
from temporalio.common import RawValue
from temporalio.contrib.pydantic import PydanticPayloadConverter, ToJsonOptions
from typing_extensions import TypedDict

from temporal_threads.fanout import values

# The default converter warns of every pydantic model that it is given.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

T = TypeVar("T")
Key = NewType("Key", int)


def converter_of(kind):
    return temporal.DataConverter(payload_converter_class=kind).payload_converter


DEFAULT = converter_of(temporal.DefaultPayloadConverter)
PYDANTIC = converter_of(PydanticPayloadConverter)
BOTH = pytest.mark.parametrize("converter", [DEFAULT, PYDANTIC], ids=["default", "pydantic"])


class Colour(StrEnum):
    RED = "red"


class Level(IntEnum):
    LOW = 1


class Unwritable(Enum):
    ONE = 1


@dataclass
class Flat:
    name: str
    id: int
    price: float = 1.5
    active: bool = True
    kind: ClassVar[str] = "flat"


@dataclass(frozen=True, slots=True, kw_only=True)
class Slotted:
    key: Key
    uuid: UUID
    when: datetime
    colour: Colour
    level: Level | None


@dataclass
class Derived(Flat):
    tags: list[str] = field(default_factory=list)


@dataclass
class Nested:
    flat: Flat
    either: Slotted | Flat | None
    many: list[Flat]
    by_number: dict[int, Flat]
    pair: tuple[int, Flat]


@dataclass
class Tree:
    id: int
    children: list["Tree"] = field(default_factory=list)


@dataclass
class Checked:
    id: int
    scale: InitVar[int] = 2

    def __post_init__(self, scale):
        if self.id == 0:
            raise RuntimeError("zero")
        self.id *= scale


@dataclass
class Computed:
    id: int
    square: int = field(init=False, default=0)


@dataclass
class Box(Generic[T]):
    id: T


@dataclass
class Loose:
    id: Any
    name: Literal["a", "b"] = "a"


@dataclass
class Unresolved:
    id: "Missing"  # noqa: F821


@dataclass
class AlsoDict(dict):
    id: int


class Pair(NamedTuple):
    id: int
    name: str


class Shape(TypedDict):
    id: int
    flat: Flat


class Model(pydantic.BaseModel):
    id: int = pydantic.Field(gt=0)
    name: str = pydantic.Field("", alias="title")
    price: float = 0
    day: date | None = None
    flats: list[Flat] = []


class AsNumber(temporal.TransferTypeConverter):
    transfer_type = int

    def to_transfer_type(self, value):
        return value.id

    def from_transfer_type(self, value, type_hint):
        return type_hint(value)


@temporal.transfer_type_convertible(AsNumber)
@dataclass
class Transferred:
    id: int


TYPES = [
    *(int, float, str, bool, bytes, type(None), Key, Colour, Level, UUID, datetime, date),
    *(Flat, Slotted, Derived, Nested, Computed, Pair, Shape, Transferred, Flat | None),
    *(list[Flat], tuple[Flat, ...], dict[str, Flat], dict[Level, int], set[int]),
]
HINTS = [
    *(*TYPES, Tree, Checked, Loose, Unresolved, AlsoDict, Model, RawValue, Unwritable),
    *(None, Any, dict, list, Annotated[int, []], Checked | Flat, Box[int]),
]
ODD_VALUES = [
    *(Unwritable.ONE, Decimal(1), Counter("aa"), defaultdict(list), OrderedDict(b=1, a=2)),
    *(AlsoDict(1), Flat, WorkflowType(name="a"), RawValue(Payload(data=b"1")), object()),
    *({1: 1, "a": 2}, {(1,): 2}, {None: 1}, "\ud800", "x" * 200, range(2), Checked(1)),
    *(Tree(1, [Tree(2)]), Model(id=1, title="é", price=float("inf"), flats=[Flat("a", 1)])),
]
ANY_VALUE = st.recursive(
    st.one_of(*map(st.from_type, TYPES), st.sampled_from(ODD_VALUES)),
    lambda inner: st.builds(Loose, inner) | st.lists(inner, max_size=2) | st.tuples(inner),
    max_leaves=3,
)
FIELD_NAMES = st.sampled_from(["id", "name", "price", "active", "square", "children", "other"])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | st.sampled_from(["a", "red"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELD_NAMES, inner, max_size=4),
    max_leaves=5,
)


def outcome(fn, *args):
    """Describe what a call gives or raises, so that 1, 1.0 and True differ and NaN equals NaN."""
    try:
        return repr(fn(*args))
    except Exception as error:
        return type(error), str(error), repr(error.__cause__)


def check_writing(converter, items):
    serialize = values.serializer(converter)
    for item in items:
        expected = outcome(lambda item: values.payload_bytes(converter.to_payload(item)), item)
        assert outcome(serialize, item) == expected


def check_reading(converter, payloads, hint):
    expected = outcome(converter.from_payloads, payloads, hint and [hint] * len(payloads))
    serialized = [*map(values.payload_bytes, payloads)]
    assert outcome(values.deserialize, converter, serialized, hint) == expected


def as_json(data):
    return Payload(metadata={"encoding": b"json/plain"}, data=data)


@BOTH
@settings(max_examples=200, deadline=None)
@given(st.lists(ANY_VALUE, max_size=4))
def test_any_value_gives_the_converters_bytes_or_error(converter, items):
    check_writing(converter, items)


@BOTH
def test_odd_values_give_the_converters_bytes_or_error_alone_and_in_a_dataclass(converter):
    cycle = Tree(1)
    cycle.children.append(cycle)
    check_writing(converter, [*ODD_VALUES, *map(Loose, ODD_VALUES), *ODD_VALUES, Transferred(1)])
    with pytest.raises((RecursionError, ValueError)):
        values.serialize(converter, cycle)


@pytest.mark.slow
@BOTH
@settings(max_examples=150, deadline=None)
@given(st.sampled_from(TYPES).flatmap(lambda t: st.lists(st.from_type(t), min_size=1, max_size=2)))
def test_written_values_are_read_as_the_converter_reads_them_with_any_hint(converter, items):
    try:
        payloads = converter.to_payloads(items)
    except (TypeError, ValueError):
        return
    for hint in HINTS:
        check_reading(converter, payloads, hint)


@BOTH
@settings(max_examples=100, deadline=None)
@given(st.lists(ANY_JSON, min_size=1, max_size=2))
def test_json_of_the_wrong_shape_is_read_or_refused_as_the_converter_does(converter, documents):
    for hint in HINTS:
        check_reading(converter, [as_json(json.dumps(each).encode()) for each in documents], hint)


@BOTH
@pytest.mark.parametrize(
    "data",
    [
        *(b"", b" 1", b"1 ", b"1,2", b"[1", b"\xff", "1".encode("utf-16"), b'{"id":0}'),
        *(b'{"id":1}', b'{"id":true,"name":"a","price":2}', b'{"id":2,"square":4}'),
    ],
)
def test_odd_json_is_read_or_refused_as_the_converter_does(converter, data):
    for hint in HINTS:
        check_reading(converter, [as_json(b'{"id":1}'), as_json(data)], hint)
        check_reading(converter, [as_json(data)], hint)


@pytest.mark.parametrize(
    ("converter", "item"),
    [
        (DEFAULT, Nested(Flat("a", 1), None, [Flat("b", 2)], {3: Flat("c", 3)}, (4, Flat("", 4)))),
        (DEFAULT, Slotted(key=1, uuid=UUID(int=1), when=datetime.min, colour="red", level=None)),
        (PYDANTIC, Model(id=1, flats=[Flat("a", 1)])),
    ],
)
def test_ordinary_records_do_not_reach_the_converter(converter, item, monkeypatch):
    monkeypatch.setattr(converter, "to_payloads", None)
    monkeypatch.setattr(converter, "from_payloads", None)
    serialized = [values.serialize(converter, each) for each in (item, None)]
    assert values.deserialize(converter, serialized, type(item)) == [item, None]


class Shouting(temporal.AdvancedJSONEncoder):
    def encode(self, value):
        return super().encode(value).upper()


class LeavesOutUnset(PydanticPayloadConverter):
    def __init__(self):
        super().__init__(ToJsonOptions(exclude_unset=True))


def test_a_converter_with_parts_or_options_of_the_users_is_always_asked(monkeypatch):
    assert values.serialize(converter_of(LeavesOutUnset), Model(id=1)).endswith(b'{"id":1}')
    with_options = converter_of(lambda: PydanticPayloadConverter(ToJsonOptions(exclude_unset=True)))
    assert values.serialize(with_options, Model(id=1)).endswith(b'{"id":1}')

    kind, name = temporal.DefaultPayloadConverter, "default_encoding_payload_converters"
    *first, last = getattr(kind, name)
    loud = temporal.JSONPlainPayloadConverter(encoder=Shouting, encoding="json/loud")
    for parts in ((*first, loud), (loud, *first, last)):
        monkeypatch.setattr(kind, name, parts)
        assert values.serialize(converter_of(kind), "a").endswith(b'"A"')


def test_no_class_outlives_the_conversion_of_its_values():
    cls = make_dataclass("OfOneRun", [("id", int)])
    assert values.deserialize(DEFAULT, [values.serialize(DEFAULT, cls(1))], cls) == [cls(1)]
    reference = weakref.ref(cls)
    del cls
    gc.collect()
    assert reference() is None


def test_the_shortcut_works_where_pydantic_is_not_installed():
    program = (
        "import sys; sys.modules.update(pydantic=None, pydantic_core=None);"
        "from temporalio.converter import default; from temporal_threads import compat;"
        "assert compat.json_shortcut(default().payload_converter).write([1]) == b'[1]'"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

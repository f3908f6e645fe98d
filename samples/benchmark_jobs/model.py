"""What jobs and bots tell each other."""

import math
from dataclasses import KW_ONLY, dataclass, field, fields

LOCK_NAMESPACE = "perf"
TIME_PAIR = "time-pair"
REJOIN = "rejoin"
COMMAND_FAILED = "CommandFailed"
BUILD = "{build}"

# Fewer cannot bound a median with 95% confidence. More could fill the job's history.
MIN_PAIRS, MAX_PAIRS = 6, 500
# Each run of a bisection is given them all.
MAX_BUILDS = 10_000
# By how many pairs one answer must lead in a step of a bisection that can give the verdict.
VERDICT_LEAD = 12


def task_queue_of(bot: str) -> str:
    return f"{LOCK_NAMESPACE}-bot-{bot}"


@dataclass(frozen=True)
class Terms:
    """What every kind of job says of the bots that it wants."""

    name: str
    _: KW_ONLY
    pool: str = "bots"
    labels: dict[str, str] = field(default_factory=dict)
    """What a bot must have."""
    priority: int = 3
    """From 1, which gets the next free bot first, to 5."""
    timeout: float = 600
    """Seconds that one run of a command may take."""
    patience: float = 20
    """Seconds of silence after which a bot counts as gone."""

    def __post_init__(self) -> None:
        self._check_range("priority", self.priority, 1, 5)
        if self.timeout <= 0 or self.patience <= 0:
            raise ValueError(f"{self.name}: timeout and patience must be positive")

    def _check_range(self, what: str, value: object, lowest: int, highest: int) -> None:
        if type(value) is not int or not lowest <= value <= highest:
            raise ValueError(f"{self.name}: {what} must be from {lowest} to {highest:,}")

    def _check_strings(self, what: str, words: object) -> None:
        if not (words and isinstance(words, list) and all(isinstance(w, str) for w in words)):
            raise ValueError(f"{self.name}: {what} is a list of strings, not {words!r}")


@dataclass(frozen=True)
class Job(Terms):
    """Compare two commands. Each is a program and its arguments, as the bots know them."""

    a: list[str]
    b: list[str]
    pairs: int = 10
    bots_at_once: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_strings("a command", self.a)
        self._check_strings("a command", self.b)
        self._check_range("pairs", self.pairs, MIN_PAIRS, MAX_PAIRS)
        if self.bots_at_once < 1:
            raise ValueError(f"{self.name}: bots_at_once must be positive")


@dataclass(frozen=True)
class Bisection(Terms):
    """Find the build that made a command slower."""

    command: list[str]
    """A program and its arguments, in which ``{build}`` stands for a build."""
    builds: list[str]
    """The oldest comes first."""
    min_slowdown: float = 0.1
    """The least that counts as a regression. With 0.1, that is taking a tenth longer."""
    max_pairs: int = 60
    """The most pairs that one step may time."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_strings("a command", self.command)
        self._check_strings("builds", self.builds)
        self._check_range("the number of builds", len(self.builds), 2, MAX_BUILDS)
        self._check_range("max_pairs", self.max_pairs, VERDICT_LEAD, MAX_PAIRS)
        if not any(BUILD in word for word in self.command):
            raise ValueError(f"{self.name}: the command has no {BUILD}, so no build would differ")
        if not (isinstance(self.min_slowdown, int | float) and 0 < self.min_slowdown < math.inf):
            raise ValueError(f"{self.name}: min_slowdown must be a positive number, such as 0.1")

    def comparison(self, a: int, b: int) -> Job:
        """Give the job that compares the builds at two indexes, on the same terms."""
        terms = {each.name: getattr(self, each.name) for each in fields(Terms)}
        return Job(a=self._command_for(a), b=self._command_for(b), **terms)

    def _command_for(self, index: int) -> list[str]:
        return [word.replace(BUILD, self.builds[index]) for word in self.command]


@dataclass(frozen=True)
class Order:
    """One pair, for a bot to time."""

    job: Job
    number: int
    clean_up: bool = False
    """The bot's last holder did not release it, and may have left the machine in any state."""


@dataclass(frozen=True)
class Run:
    started: float
    """On the bot's clock, in seconds since 1970."""
    seconds: float


@dataclass(frozen=True)
class Pair:
    number: int
    bot: str
    a: Run
    b: Run

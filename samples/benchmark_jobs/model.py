"""What jobs and bots tell each other."""

from dataclasses import dataclass, field

LOCK_NAMESPACE = "perf"
TIME_PAIR = "time-pair"
REJOIN = "rejoin"
COMMAND_FAILED = "CommandFailed"

# Fewer cannot bound a median with 95% confidence. More could fill the job's history.
MIN_PAIRS, MAX_PAIRS = 6, 500


def task_queue_of(bot: str) -> str:
    return f"{LOCK_NAMESPACE}-bot-{bot}"


@dataclass(frozen=True)
class Job:
    """Compare two commands. Each is a program and its arguments, as the bots know them."""

    name: str
    a: list[str]
    b: list[str]
    pairs: int = 10
    pool: str = "bots"
    labels: dict[str, str] = field(default_factory=dict)
    """What a bot must have."""
    bots_at_once: int = 2
    timeout: float = 600
    """Seconds that one run of a command may take."""
    patience: float = 20
    """Seconds of silence after which a bot counts as gone."""

    def __post_init__(self) -> None:
        for words in (self.a, self.b):
            if not (words and isinstance(words, list) and all(isinstance(w, str) for w in words)):
                raise ValueError(f"{self.name}: a command is a list of strings, not {words!r}")
        if not (isinstance(self.pairs, int) and MIN_PAIRS <= self.pairs <= MAX_PAIRS):
            raise ValueError(f"{self.name}: pairs must be from {MIN_PAIRS} to {MAX_PAIRS}")
        if self.bots_at_once < 1 or self.timeout <= 0 or self.patience <= 0:
            raise ValueError(f"{self.name}: bots_at_once, timeout and patience must be positive")


@dataclass(frozen=True)
class Order:
    """One pair, for a bot to time."""

    job: Job
    number: int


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

"""Who is compared, and on what."""

from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20
CHAINS = {1: 512, 128: 128, 2048: 8}  # For each length of chain, how many of them the latency rows take in turn.
SMALL_BYTES = 4 * KIB  # The objects of those chains.
SIZES = {"64KiB": 64 * KIB, "2MiB": 2 * MIB, "32MiB": 32 * MIB}
VOLUME_BYTES = 256 * MIB  # Moved in one round; far more than a CPU's caches hold.
ARENA_BYTES = 2 * VOLUME_BYTES  # So that no system's allocator or watermark makes it evict.
CROWD, CROWD_KEYS = 8, 128
TRACE_BLOCKS, TRACE_BLOCK_BYTES = 4000, 64 * KIB


@dataclass(frozen=True)
class System:
    name: str
    title: str
    adapter: str  # Names both its module in systems/ and its environment.
    verbs: str  # The jobs that it takes part in.
    can_freeze: bool = True  # Mooncake's daemon unmaps a client that is silent for 10 s, and has no setting for that.


STORE = "start idle memory lookup lock crowd copy pull trace"
OURS = System("kvside", "kvside", "kvside", STORE)
# With a cluster key, this is the default. It is shown, and has no target here, since no rival encrypts.
ENCRYPTED = System("kvside-encrypted", "kvside, encrypted", "kvside", "pull")
RIVALS = (
    ENCRYPTED,
    System("mooncake", "Mooncake, embedded", "mooncake", STORE, can_freeze=False),
    System("mooncake-daemon", "Mooncake, daemon", "mooncake", STORE, can_freeze=False),
    System("datasystem", "datasystem", "datasystem", STORE),
    System("lmcache", "LMCache", "lmcache", STORE.replace("lookup", "")),
    System("valkey", "Valkey", "valkey", "start idle memory lookup copy pull trace"),
    System("valkey-bare", "Valkey, bare socket", "valkey", "copy pull"),
    System("nixl", "NIXL", "nixl", "pull"),
    System("nixl-tuned", "NIXL, tuned", "nixl", "pull"),
)


@dataclass(frozen=True)
class Stage:
    """A set-up of servers. Each stage starts them anew."""

    name: str
    nodes: int = 1
    arena_bytes: int = ARENA_BYTES
    object_bytes: int | None = None  # If all have one size, which a system may then be tuned for.


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    unit: str
    is_total: bool = False  # Its figure covers all rounds so far, so only the last counts.

    @property
    def is_more_better(self) -> bool:
        return self.unit in ("GB/s", "requests/s")


@dataclass(frozen=True)
class Job:
    """One turn of a job calls the worker's method `verb`, which returns one figure for each row."""

    stage: Stage
    verb: str
    argument: int
    rows: tuple[Row, ...]
    rounds_max: int | None = None  # A job that sets this is slow and steady, and has no round to warm up.


def _moves(label: str, *verbs: str) -> tuple[Row, ...]:
    size = f"{label[:-3]} {label[-3:]}"
    rates = (Row(f"{verb}-{label}", f"{verb.capitalize()}, {size}", "GB/s") for verb in verbs)
    costs = (Row(f"cpu-{verb}-{label}", f"CPU to {verb}, {size}", "s/GB") for verb in verbs)
    return (*rates, *costs)


def _chain(verb: str, title: str, keys: int) -> Job:
    return Job(CHAINED, verb, keys, (Row(f"{verb}-{keys}", f"{title}, {keys:,} key{'s' * (keys > 1)}", "µs"),))


START, CHAINED, COPIES = Stage("start"), Stage("chains"), Stage("copies")
PEERS = {label: Stage(f"peers-{label}", nodes=2, object_bytes=size) for label, size in SIZES.items()}
TRACE = Stage("trace", arena_bytes=TRACE_BLOCKS * TRACE_BLOCK_BYTES)
_CROWD_ROWS = tuple(Row(f"crowd-{p}", f"{CROWD} clients lock {CROWD_KEYS} keys, {p}", "µs") for p in ("p50", "p99"))
_TRACE_ROWS = (
    Row("trace-rate", "Trace", "requests/s"),
    Row("trace-hits", "Trace, of all blocks", "% hits", is_total=True),
    Row("trace-refused", "Trace, of the blocks put", "% refused", is_total=True),
)
JOBS = (
    Job(CHAINED, "memory", 0, (Row("memory", "Memory an object", "bytes"),), rounds_max=1),
    Job(CHAINED, "idle", 0, (Row("idle", "Idle CPU", "% of a core"),), rounds_max=3),
    *(_chain("lookup", "Lookup", keys) for keys in CHAINS),
    *(_chain("lock", "Lock and unlock", keys) for keys in CHAINS),
    Job(CHAINED, "crowd", CROWD_KEYS, _CROWD_ROWS),
    *(Job(COPIES, "copy", size, _moves(label, "put", "read")) for label, size in SIZES.items()),
    *(Job(PEERS[label], "pull", size, _moves(label, "pull")) for label, size in SIZES.items()),
    Job(TRACE, "trace", TRACE_BLOCK_BYTES, _TRACE_ROWS),
    *(Job(stage, "start", 0, (Row("start", "Start-up", "s"),), rounds_max=1) for stage in (CHAINED, COPIES, START)),
)
_ORDER = ["lookup", "lock", "crowd", "put", "read", "pull", "trace", "cpu", "idle", "memory", "start"]
ROWS = sorted({row: 0 for job in JOBS for row in job.rows}, key=lambda row: _ORDER.index(row.name.split("-")[0]))

Figures = dict[str, dict[str, list[float]]]  # By row, then by system: one for each round.

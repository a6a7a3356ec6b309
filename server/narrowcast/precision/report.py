"""What was measured about one variant."""

from narrowcast.records import Record


class OutputError(Record):
    """One output against fp32. For a float output the figures are relative L2 errors; for any other,
    shares of elements that differ."""

    name: str
    error: float
    slice_error: float  # the 95th percentile over slices, on the worst axis
    worst_row: float
    top_class_agreement: float | None = None  # over clearly decided rows; None unless class scores


class KeptNode(Record):
    """A node that computes in a higher precision than the variant's."""

    name: str
    op: str
    precision: str
    reason: str


class Report(Record):
    precision: str  # as asked for
    chosen: str  # what `auto` picked; otherwise the same
    executed: str  # what the hardware computes in, such as "int8+bf16"; "fp32" where it widens the graph
    engine: str
    device: str
    tolerance: float
    samples: str  # their origin, in words
    sample_rows: int = 0  # requests behind `outputs`; kept out of the search unless a note says otherwise
    outputs: tuple[OutputError, ...] = ()
    speedup: float | None = None  # over fp32, timed in turns
    weight_bytes: int = 0
    lowered_share: float = 0.0  # of the arithmetic
    kept: tuple[KeptNode, ...] = ()
    cpu_nodes: tuple[str, ...] = ()  # nodes that the device left to the CPU
    notes: tuple[str, ...] = ()
    seconds: float = 0.0  # to convert and check

    @property
    def error(self) -> float:
        return max((output.error for output in self.outputs), default=0.0)

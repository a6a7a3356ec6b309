"""Per-model serving settings. None is needed; they carry what a Triton configuration asks for."""

from narrowcast.records import Record


class Reshape(Record):
    """A tensor that clients see in another shape than the model. Both include any batch axis; -1 is free."""

    outer: tuple[int, ...]
    inner: tuple[int, ...]


class ServingOptions(Record):
    max_batch_size: int | None = None  # rows in one request or batch; 0 turns batching off
    predictors: int | None = None
    reshapes: dict[str, Reshape] = {}  # noqa: RUF012 (pydantic copies defaults)
    labels: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (class names, by output)

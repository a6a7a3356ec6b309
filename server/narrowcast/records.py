"""The base of every value that is stored, sent as JSON or passed to a child process."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable. Stored records outlive releases, so a field added later needs a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings", defer_build=True)

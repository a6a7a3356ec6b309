"""How one server process is set up. The defaults here are the command line's defaults."""

from dataclasses import dataclass, field
from pathlib import Path

from narrowcast.errors import InvalidInput


@dataclass(frozen=True)
class Settings:
    store: str = "narrowcast-store"
    host: str = "127.0.0.1"
    grpc_port: int = 8001
    http_port: int = 8000
    metrics_port: int = 8002

    device: str = "auto"
    threads: int | None = None
    gpu_memory: int | None = None
    memory_budget: int | None = None
    worker_memory: int | None = None

    admin_token: str | None = field(default=None, repr=False)
    infer_token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    shared_memory: bool = False

    convert_on_demand: bool = True
    conversion_timeout: float = 3600.0
    conversion_memory: int | None = None
    replay_share: float = 0.02

    max_message_size: int = 256 << 20
    max_upload_size: int = 128 << 30
    max_queue: int = 512
    max_queue_size: int = 1 << 30
    max_connections: int = 4096
    stall_timeout: float = 300.0
    drain_timeout: float = 25.0

    log_format: str = "text"
    otlp_endpoint: str | None = None

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise InvalidInput("TLS needs both --tls-cert and --tls-key")
        for option, token in (("--admin-token", self.admin_token), ("--infer-token", self.infer_token)):
            # An empty one is most likely a variable that was never set, and must not mean "open".
            if token is not None and not (
                token.isascii() and token.isprintable() and token.strip() == token != ""
            ):
                raise InvalidInput(
                    f"{option} must be printable ASCII, not empty, with no space at either end"
                )
        if not 0 < self.max_message_size < 1 << 31:
            raise InvalidInput("--max-message-size must be above 0 and under 2GiB, which is protobuf's limit")

import narrowcast  # noqa: F401 (turns the runtimes' telemetry off before any test imports them)

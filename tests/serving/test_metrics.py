import numpy as np

from tests.networks import dense, normal

FAMILIES = (
    "requests_total",
    "request_duration_seconds_count",
    "queue_duration_seconds_count",
    "compute_duration_seconds_count",
    "batch_size_count",
)


def test_series_are_by_model_version_and_precision_and_go_with_the_model(server):
    server.upload("counted", dense(), precision=["fp32", "bf16"])
    for precision, count in (("fp32", 2), ("bf16", 3)):
        for _ in range(count):
            server.client.infer("counted", [normal(2, 32)], precision)
        labels = {"model": "counted", "version": 1, "precision": precision}
        assert [server.metric(family, **labels) for family in FAMILIES] == [count] * len(FAMILIES)
        assert server.metric("requests_total", code="OK", **labels) == count
        assert server.metric("batch_size_sum", **labels) == 2 * count
        assert server.metric("load_duration_seconds", **labels) > 0
        assert server.metric("conversion_duration_seconds", **labels) > 0

    report = server.client.report("counted:bf16")["variants"][0]
    assert server.metric("weight_bytes", model="counted", precision="fp32") == 32 * 32 * 4
    assert server.metric("weight_bytes", **labels) == 32 * 32 * 2
    assert np.isclose(server.metric("measured_error", **labels), report["error"]) and report["error"] > 0
    assert server.metric("variant_info", executed=report["executed"], **labels) == 1
    for sample in server.scrape():
        if "model" in sample.labels:
            assert sample.name.startswith("narrowcast_") and {"version", "precision"} <= sample.labels.keys()

    server.client.delete("counted")
    assert not [sample for sample in server.scrape() if sample.labels.get("model") == "counted"]

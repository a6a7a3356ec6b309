import runpy
from pathlib import Path

import pytest
from google.protobuf import descriptor_pool
from tritonclient.grpc import model_config_pb2 as triton_config
from tritonclient.grpc import service_pb2 as triton_service

from narrowcast_client.protos import POOL, inference_pb2, model_config_pb2, registry_pb2

ROOT = Path(__file__).parents[2]


def test_committed_stubs_are_current():
    script = runpy.run_path(str(ROOT / "protos" / "generate.py"))
    committed = {path.name: path.read_text() for path in script["TARGET"].glob("*_pb2.py*")}
    assert committed == script["generate"](), "run: python protos/generate.py"


def test_stubs_stay_out_of_the_default_pool():
    for module in (inference_pb2, model_config_pb2, registry_pb2):
        assert module.DESCRIPTOR.pool is POOL
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("narrowcast.Target")


def test_calls_match_tritonclient():
    def calls(module):
        return {
            m.full_name: (
                m.input_type.full_name,
                m.output_type.full_name,
                m.client_streaming,
                m.server_streaming,
            )
            for m in module.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
        }

    assert len(calls(inference_pb2)) == 20
    assert calls(inference_pb2) == calls(triton_service)


def wire_form(field):
    return (
        field.number,
        field.type,
        field.is_repeated,
        field.is_packed,
        field.containing_oneof and field.containing_oneof.name,
        field.message_type and field.message_type.full_name,
        field.enum_type and {value.name: value.number for value in field.enum_type.values},
    )


@pytest.mark.parametrize("ours, theirs", [(inference_pb2, triton_service), (model_config_pb2, triton_config)])
def test_fields_match_tritonclient(ours, theirs):
    pending = list(ours.DESCRIPTOR.message_types_by_name.values())
    compared = 0
    while pending:
        message = pending.pop()
        pending += message.nested_types
        stock = theirs.DESCRIPTOR.pool.FindMessageTypeByName(message.full_name)
        for field in message.fields:
            assert wire_form(field) == wire_form(stock.fields_by_name[field.name]), field.full_name
            compared += 1
    assert compared > 100


def test_model_config_has_every_setting_of_tritons():
    ours, theirs = (module.ModelConfig.DESCRIPTOR for module in (model_config_pb2, triton_config))
    assert set(ours.fields_by_name) == set(theirs.fields_by_name)

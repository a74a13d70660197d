"""Message sizes, pings, health, reflection and keys."""

import time

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from shoal.client import Admin, Client, ShoalError
from shoal.rpc.ports import MAX_MESSAGE_BYTES
from shoal.v1 import cluster_pb2, cluster_pb2_grpc, inference_pb2_grpc
from shoal.v1 import inference_pb2 as pb
from tests.harness import is_serving, wait_until


@pytest.mark.slow
def test_a_5_mib_reply_passes(cluster):
    fields = {"n": 64, "max_tokens": 220, "ignore_eos": True, "top_logprobs": 20}
    answer = cluster.client.generate("a", **fields)
    pieces = [
        each.piece for one in answer.completions for token in one.token_details for each in token.alternatives
    ]
    assert sum(len(piece) + 12 for piece in pieces) > 5 * 2**20


@pytest.mark.slow
def test_a_frame_of_many_long_prompts_passes(cluster):
    cluster.admin.pause()
    cluster.admin.configure(max_batch_size=64, max_batch_tokens=10**7)
    futures = [cluster.client.submit([number + 5] * 30_000, max_tokens=0) for number in range(60)]
    wait_until(lambda: cluster.status().queued_requests == 60)
    cluster.admin.resume()
    assert [each.result().usage.prompt_tokens for each in futures] == [30_000] * 60
    cluster.admin.configure(reset=True)


def test_a_message_over_the_limit_is_refused(cluster):
    with pytest.raises(grpc.RpcError, match=str(MAX_MESSAGE_BYTES)) as refusal:
        cluster.stub.Generate(pb.GenerateRequest(text="a" * MAX_MESSAGE_BYTES))
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.slow
def test_a_client_may_ping_all_through_a_silent_call(cluster):
    """By default a server sends GOAWAY at the third early ping."""
    options = [("grpc.keepalive_time_ms", 1200), ("grpc.http2.max_pings_without_data", 0)]
    cluster.admin.pause()
    try:
        with grpc.insecure_channel(cluster.address, options) as channel:
            stub = inference_pb2_grpc.InferenceServiceStub(channel)
            call = stub.Generate.future(pb.GenerateRequest(text="a", max_tokens=1))
            time.sleep(6.5)
            cluster.admin.resume()
            assert call.result().usage.completion_tokens == 1
    finally:
        cluster.admin.resume()


def test_every_port_has_health_and_reflection(cluster):
    ports = {
        cluster.address: "shoal.v1.InferenceService",
        cluster.admin_address: "shoal.v1.AdminService",
        cluster.scheduler_address: "shoal.v1.SchedulerService",
        cluster.status().workers[0].address: "shoal.v1.WorkerService",
    }
    for address, service in ports.items():
        assert (is_serving(address), is_serving(address, service), is_serving(address, "x")) == (
            True,
            True,
            False,
        )
        with grpc.insecure_channel(address) as channel:
            database = ProtoReflectionDescriptorDatabase(channel)
            assert service in database.get_services()
            assert database.FindFileContainingSymbol(service).package == "shoal.v1"


def test_each_door_opens_only_to_its_own_key(start_cluster):
    inner = {"cluster_key": "inner-secret"}
    cluster = start_cluster(
        worker=inner,
        scheduler=inner | {"admin_key": "admin-secret"},
        tokenizer=inner | {"api_key": "api-secret"},
    )
    assert cluster.client.generate("a", max_tokens=1).token_ids
    for key in (None, "inner-secret", "api-secre"):
        with (
            Client(cluster.address, api_key=key) as client,
            Admin(cluster.admin_address, admin_key=key) as admin,
        ):
            for call in (lambda: client.generate("a"), client.get_model, admin.get_cluster, admin.pause):
                with pytest.raises(ShoalError) as refusal:
                    call()
                assert refusal.value.code == grpc.StatusCode.UNAUTHENTICATED

    with (
        grpc.insecure_channel(cluster.scheduler_address) as to_scheduler,
        grpc.insecure_channel(cluster.status().workers[0].address) as to_worker,
    ):
        scheduler = cluster_pb2_grpc.SchedulerServiceStub(to_scheduler)
        worker = cluster_pb2_grpc.WorkerServiceStub(to_worker)
        wrong = [("authorization", "Bearer api-secret")]
        for call in (
            lambda: next(scheduler.Join(cluster_pb2.JoinRequest(), metadata=wrong)),
            lambda: next(scheduler.Exchange(iter(()))),
            lambda: scheduler.Abort(pb.AbortRequest(request_id="r")),
            lambda: next(worker.Work(iter(()))),
            lambda: worker.Control(cluster_pb2.Command(), metadata=wrong),
        ):
            with pytest.raises(grpc.RpcError) as refusal:
                call()
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert not any("secret" in each.log for each in cluster.services)

"""A quantized model, through the real services."""

import json

from tests.cluster.test_metrics import get
from tests.gguf_files import write_gguf
from tests.harness import free_address, wait_until


def test_a_gguf_file_serves_through_a_lost_worker_and_an_update_to_another_type(
    start_cluster, tiny_model, tmp_path
):
    first, second = (write_gguf(tiny_model, tmp_path / f"{kind}.gguf", kind) for kind in ("Q4_0", "Q8_0"))
    cluster = start_cluster(1, first)
    stream = cluster.start_endless()
    cluster.add_worker(metrics_listen=(metrics := free_address()))
    cluster.wait_ready()
    cluster.workers["w1"].kill()
    wait_until(lambda: [each.worker_id for each in cluster.status().workers] == ["w2"])
    cluster.check_undisturbed(stream)
    assert 'shoal_worker_weight_bytes{format="Q4_0"' in get(metrics, "/metrics")[1]
    assert "float16 KV cache" in cluster.status().workers[0].device

    assert cluster.admin.update_weights(str(second)).success
    formats = [line for line in get(metrics, "/metrics")[1].splitlines() if "weight_bytes{" in line]
    assert ['format="Q8_0"' in line for line in formats] == [True]
    chat, schema = [{"role": "user", "content": "Hello"}], {"enum": [[1, 2], "three"]}
    assert json.loads(cluster.client.generate(chat, json_schema=schema, max_tokens=99).text) in schema["enum"]
    cluster.wait_idle()

"""`stoker serve`: what it finds, what it refuses, and how it stops."""

import http.client
import json
import re
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import onnx
import pytest
import trustme

from stoker.cli.serve import serve
from stoker.runtime.errors import StokerError
from stoker.serve.server import Tls
from stoker.serve.sources import find_sources
from tests.serve.harness import HOST, Server, Watched, infer, serving, touch, wait_until
from tests.serve.models import assert_matches, model, random_ids

COMMAND = [sys.executable, "-m", "stoker", "serve"]


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) != 0


def test_a_folder_is_served_and_sigterm_finishes_what_was_accepted(engine, tmp_path, pytestconfig):
    touch(tmp_path, "text/2/model.onnx", "text/10/model.engine")
    onnx.save(model("add"), tmp_path / "text/2/model.onnx")
    engine("embed").save(tmp_path / "text/10/model.engine")
    command = [*COMMAND, tmp_path, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=pytestconfig.rootpath) as process:
        try:
            line = next(line for line in process.stdout if line.startswith("Serving"))
            server, inputs = Server(*map(int, re.findall(rf"{HOST}:(\d+)", line))), random_ids(0, (1, 2))
            assert_matches("embed", inputs, server.infer("grpc", "text", inputs))
            assert json.loads(server.request("/v2/models/text/versions/2")[1])["inputs"][0]["name"] == "a"

            body = json.dumps({"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1, 1], "data": [1]}]}).encode()
            with closing(http.client.HTTPConnection(HOST, server.ports["http"])) as connection:
                connection.request("POST", "/v2/models/text/infer", body[:5], {"Content-Length": len(body)})
                wait_until(lambda: server.metric("stoker_pending_requests") == 1)
                process.send_signal(signal.SIGTERM)
                wait_until(lambda: refuses_connections(server.ports["http"]))
                connection.send(body[5:])
                assert connection.getresponse().status == 200
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_stopping_finishes_queued_requests(engine, protocol):
    watched, inputs = Watched(engine("embed")), random_ids(0, (1, 3))

    def open_gate_once_stopping(port):
        wait_until(lambda: refuses_connections(port))
        watched.gate.set()

    with ThreadPoolExecutor(4) as pool, serving({"embed": watched}) as server:
        accepted = [pool.submit(server.infer, protocol, "embed", inputs) for _ in range(3)]
        wait_until(lambda: server.metric("stoker_pending_requests") == 3)
        pool.submit(open_gate_once_stopping, server.ports["http"])
    for each in accepted:
        assert_matches("embed", inputs, each.result())


def test_tls(engine, tmp_path):
    authority, inputs = trustme.CA(), random_ids(0, (1, 3))
    certificate = authority.issue_cert(HOST)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    with serving({"embed": engine("embed")}, tls=Tls(tmp_path / "cert.pem", tmp_path / "key.pem")) as server:
        with server.client("grpc", ssl=True, root_certificates=tmp_path / "authority.pem") as client:
            assert_matches("embed", inputs, infer(client, "embed", inputs))
        context = ssl.create_default_context(cafile=tmp_path / "authority.pem")
        with closing(http.client.HTTPSConnection(HOST, server.ports["http"], context=context)) as connection:
            connection.request("GET", "/v2/models/embed/ready")
            assert connection.getresponse().status == 200


def test_models_are_found_in_every_layout(tmp_path):
    touch(tmp_path, "a.onnx", "a.engine", "b.v2.onnx", "c/1/model.onnx", "c/3/model.plan", "c/4/model.onnx/model.onnx")
    touch(tmp_path, "d/model.onnx", "notes.txt", ".hidden/1/model.onnx", "empty/1/model.pt")
    assert {name: found.versions for name, found in find_sources(str(tmp_path)).items()} == {
        "a": {1: f"{tmp_path}/a.engine"},
        "b.v2": {1: f"{tmp_path}/b.v2.onnx"},
        "c": {
            1: f"{tmp_path}/c/1/model.onnx",
            3: f"{tmp_path}/c/3/model.plan",
            4: f"{tmp_path}/c/4/model.onnx/model.onnx",
        },
        "d": {1: f"{tmp_path}/d/model.onnx"},
    }
    assert list(find_sources(str(tmp_path / "c"))) == ["c"]
    assert list(find_sources(str(tmp_path / "a.onnx"), "renamed")) == ["renamed"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "one"}, "holds 2"),
        ({"shape": ["x=1x2"]}, "applies to one model"),
        ({"token": ""}, "token must be"),
        ({"max_queue": 0}, "above 0"),
        ({"tls_cert": __file__}, "both"),
        ({"tls_cert": __file__, "tls_key": __file__}, "PEM"),
    ],
)
def test_wrong_options_are_refused_before_anything_is_built(tmp_path, options, cause):
    touch(tmp_path, "a.onnx", "b.onnx")
    with pytest.raises(StokerError, match=cause):
        serve(str(tmp_path), **options)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.delattr("stoker.serve.server")
    monkeypatch.delitem(sys.modules, "stoker.serve.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(StokerError, match=re.escape("pip install '.[serve]'")):
        serve("model.onnx")

"""Measures `stoker serve` on a text model such as MiniLM: batching against none, then overload.

    python benchmarks/serving.py minilm.onnx

The server gets one engine thread, so that all of the engine's CPU time is on the thread that its metric follows.
Needs Linux, the `serve` extra and `tritonclient[http]`.
"""

import argparse
import asyncio
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import aiohttp
import numpy as np
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import triton_to_np_dtype

COMMAND = [str(Path(sys.executable).with_name("stoker")), "serve"]
CLIENTS = 16
TOKENS = range(8, 17)

Body = tuple[bytes, dict[str, str]]


@contextmanager
def server(model: str, *options: str) -> Iterator[str]:
    command = [*COMMAND, model, "--name", "text", "--port", "0", "--threads", "1", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
        finally:
            process.terminate()


def sentences(url: str) -> list[Body]:
    """Requests as Triton's client encodes them, made ahead so that sending them takes little of the machine."""
    with tritonclient.http.InferenceServerClient(url.removeprefix("http://")) as client:
        signatures = client.get_model_metadata("text")["inputs"]
    random, bodies = np.random.default_rng(0), []
    for length in random.choice(TOKENS, 512):
        shape, inputs = [1, int(length)], []
        for each in signatures:
            low, high = (1, 2) if "mask" in each["name"] else (0, 1) if "type" in each["name"] else (1000, 20000)
            values = random.integers(low, high, shape, triton_to_np_dtype(each["datatype"]))
            inputs.append(
                tritonclient.http.InferInput(each["name"], shape, each["datatype"]).set_data_from_numpy(values)
            )
        body, json_length = tritonclient.http.InferenceServerClient.generate_request_body(inputs)
        bodies.append((body, {"Inference-Header-Content-Length": str(json_length), "Accept-Encoding": "identity"}))
    return bodies


def metrics(url: str) -> Counter[str]:
    totals: Counter[str] = Counter()
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        for family in text_string_to_metric_families(reply.read().decode()):
            for sample in family.samples:
                totals[sample.name] += sample.value
    return totals


async def post(session: aiohttp.ClientSession, body: Body) -> int:
    async with session.post("/v2/models/text/infer", data=body[0], headers=body[1]) as reply:
        await reply.read()
        return reply.status


async def closed_loop(url: str, label: str, clients: int, seconds: float) -> float:
    """Each client sends its next request when the last is answered. Gives requests a second."""
    bodies, latencies = cycle(sentences(url)), []

    async def client(session: aiohttp.ClientSession) -> None:
        while (sent := time.perf_counter()) < started + seconds:
            if (status := await post(session, next(bodies))) != 200:
                sys.exit(f"A request failed with status {status}.")
            latencies.append(time.perf_counter() - sent)

    before, started = metrics(url), time.perf_counter()
    async with aiohttp.ClientSession(url) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    rate, used = len(latencies) / (time.perf_counter() - started), metrics(url) - before
    print(
        f"{label}: {rate:.0f} requests/s, median {statistics.median(latencies) * 1e3:.1f} ms, "
        f"{used['stoker_batch_size_sum'] / used['stoker_batch_size_count']:.1f} rows a batch, "
        f"{used['stoker_queue_seconds_sum'] / len(latencies) * 1e3:.2f} ms queued, "
        f"{used['stoker_engine_cpu_seconds_total'] / used['process_cpu_seconds_total']:.0%} of CPU time in the engine"
    )
    return rate


async def overload(url: str, rate: float, seconds: float) -> None:
    """Sends `rate` requests a second whatever the answers, while watching health and memory."""
    bodies, statuses, memory, health = cycle(sentences(url)), Counter(), [], []

    async def send(session: aiohttp.ClientSession) -> None:
        statuses[await post(session, next(bodies))] += 1

    async def watch(session: aiohttp.ClientSession) -> None:
        while (asked := time.perf_counter()) < started + seconds:
            async with session.get("/v2/health/ready", raise_for_status=True):
                health.append(time.perf_counter() - asked)
            memory.append((await asyncio.to_thread(metrics, url))["process_resident_memory_bytes"] / 2**20)
            await asyncio.sleep(1)

    async with (
        aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=900)) as session,
        aiohttp.ClientSession(url) as probes,
    ):
        started = time.perf_counter()
        tasks = [asyncio.create_task(watch(probes))]
        for number in range(int(rate * seconds)):
            await asyncio.sleep(max(started + number / rate - time.perf_counter(), 0))
            tasks.append(asyncio.create_task(send(session)))
        await asyncio.gather(*tasks)
    print(
        f"overload: {statuses.total() / (time.perf_counter() - started):.0f} requests/s answered, "
        f"by status {dict(statuses)}, slowest health check {max(health) * 1e3:.0f} ms, "
        f"MiB resident by quarter {[round(max(quarter)) for quarter in np.array_split(memory, 4)]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A text model or its engine.")
    parser.add_argument("--seconds", type=float, default=2, help="For each throughput figure.")
    parser.add_argument("--rounds", type=int, default=9, help="In each, the two servers take a turn.")
    parser.add_argument("--overload-seconds", type=float, default=60)
    options = parser.parse_args()
    with server(options.model, "--max-batch-size", "1") as plain, server(options.model) as url:
        rates, ratios = [], []
        for _ in range(options.rounds):
            without = asyncio.run(closed_loop(plain, "no batching", CLIENTS, options.seconds))
            rates.append(asyncio.run(closed_loop(url, "batching", CLIENTS, options.seconds)))
            ratios.append(rates[-1] / without)
        print(f"batching over none: median {statistics.median(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}")
        asyncio.run(closed_loop(url, "one client", 1, options.seconds))
        if options.overload_seconds:
            asyncio.run(overload(url, 5 * statistics.median(rates), options.overload_seconds))
            asyncio.run(closed_loop(url, "after overload", CLIENTS, options.seconds))


if __name__ == "__main__":
    main()

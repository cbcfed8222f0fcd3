"""`stoker serve`: the Open Inference Protocol server."""

from pathlib import Path
from typing import Annotated, Any

import typer

from stoker.cli import options
from stoker.cli.engines import open_engine
from stoker.errors import OptionError
from stoker.serve.auth import Guard
from stoker.serve.errors import ServerError
from stoker.serve.extras import importing_extra
from stoker.serve.limits import Limits


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL_OR_ENGINE", help="A model, an engine, or a folder of them.")],
    name: Annotated[str | None, typer.Option(help="The name that clients ask for. Default: the file's stem.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The HTTP port; 0 picks a free one.")] = 8000,
    grpc_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: the one after --port.")] = None,
    max_batch_size: Annotated[int, typer.Option(help="Rows in a batch; 1 turns batching off.")] = Limits.max_batch_size,
    max_delay_ms: Annotated[float, typer.Option(help="The longest wait for a batch to fill.")] = Limits.max_delay_ms,
    max_queue: Annotated[int, typer.Option(help="Unanswered requests for each model.")] = Limits.max_queue,
    max_request_bytes: Annotated[int, typer.Option(help="Also after decompression.")] = Limits.max_request_bytes,
    timeout: Annotated[float, typer.Option(help="A request's deadline, in seconds.")] = Limits.timeout,
    workers: Annotated[int, typer.Option(help="Batches of one model that run at once.")] = Limits.workers,
    max_sequences: Annotated[int, typer.Option(help="Open at once, for a model with state.")] = Limits.max_sequences,
    sequence_timeout: Annotated[
        float, typer.Option(help="Seconds after which an idle sequence gives way to new ones.")
    ] = Limits.sequence_timeout,
    token: Annotated[str | None, typer.Option(help="A bearer token that clients must send.")] = None,
    token_file: Annotated[Path | None, typer.Option(help="A file that holds the token.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate chain, for HTTP and gRPC.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's PEM key.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    shape: options.Shapes = None,
    state: options.State = None,
    capacity: options.Capacity = None,
    logits: options.Logits = "all",
    threads: options.Threads = None,
    verbose: options.Verbose = False,
) -> None:
    """Serve models over HTTP and gRPC, to clients of the Open Inference Protocol such as tritonclient.

    Example: stoker serve model.onnx --name text --port 8000
    """
    with importing_extra("serve"):
        from stoker.serve import server
        from stoker.serve.models import Repository
        from stoker.serve.sources import find_sources

    limits = Limits(
        max_batch_size, max_delay_ms, max_queue, max_request_bytes, timeout, workers, max_sequences, sequence_timeout
    )
    guard = Guard(_read_token(token, token_file))
    if (tls_cert is None) != (tls_key is None):
        raise OptionError("TLS needs both --tls-cert and --tls-key.")
    tls = server.Tls(tls_cert, tls_key) if tls_cert and tls_key else None
    if grpc_port is None:
        grpc_port = port + 1 if port else 0
    sources = find_sources(model, name)
    if (shape or state) and len(sources) > 1:
        flag = "--shape" if shape else "--state"
        raise OptionError(f"{flag} applies to one model. Build each with 'stoker build', and serve the engines.")

    settings: dict[str, Any] = {
        "device": device,
        "precision": precision,
        "shapes": options.parse_shapes(shape),
        "threads": threads,
        "capacity": capacity,
        "logits": logits,
    }
    states = {
        served: options.parse_state(state) or (found.config and found.config.state) or None
        for served, found in sources.items()
    }
    engines = {
        served: {
            version: open_engine(source, state=states[served], **settings) for version, source in found.versions.items()
        }
        for served, found in sources.items()
    }
    repository = Repository(engines, limits, {served: found.config for served, found in sources.items()})

    def announce(bound: server.Endpoints) -> None:
        for each in repository:
            typer.echo(f"{each.name}, version {each.version}: batching {'on' if each.batcher.merges else 'off'}")
        url = f"{'https' if tls else 'http'}://{bound.address(bound.http_port)}"
        typer.echo(f"Serving HTTP on {url} and gRPC on {bound.address(bound.grpc_port)}")

    server.run(repository, server.Endpoints(host, port, grpc_port, tls), guard, announce)


def _read_token(token: str | None, file: Path | None) -> str | None:
    if file is None:
        return token
    if token is not None:
        raise OptionError("Give either --token or --token-file, not both.")
    try:
        return file.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ServerError(f"Cannot read the token file '{file}': {error.strerror}.") from None

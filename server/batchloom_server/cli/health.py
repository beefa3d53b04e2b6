"""`batchloom health`: a probe for containers. It does not import numba."""

import click
import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from batchloom_client.channel import Tls, open_blocking_channel
from batchloom_client.options import connection_options


@click.command()
@connection_options
@click.option("--live", is_flag=True, help="Check liveness instead of readiness.")
@click.option("--timeout", default=2.0, show_default=True, help="Seconds to wait for the answer.")
def health(target: str, tls: Tls | None, live: bool, timeout: float) -> None:
    """Exit 0 if the server is ready, and 1 if it is not."""
    request = HealthCheckRequest(service="liveness" if live else "readiness").SerializeToString()
    with open_blocking_channel(target, tls) as channel:
        check: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/grpc.health.v1.Health/Check")
        try:
            status = HealthCheckResponse.FromString(check(request, timeout=timeout)).status
        except grpc.RpcError as error:
            raise click.ClickException(f"{target}: {error.code().name}: {error.details()}") from None
    click.echo(HealthCheckResponse.ServingStatus.Name(status))
    raise SystemExit(status != HealthCheckResponse.SERVING)

"""The gateway's certificate, and the authorities of its clients."""

import ssl
from pathlib import Path

import grpc


def load(certificate: Path, key: Path, client_authorities: Path | None) -> grpc.ServerCredentials:
    """Raises `OSError` for files that will not do."""
    # gRPC would only say that it cannot bind.
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trial.load_cert_chain(certificate, key, password="")
    if client_authorities is not None:
        trial.load_verify_locations(client_authorities)
    return grpc.ssl_server_credentials(
        [(key.read_bytes(), certificate.read_bytes())],
        root_certificates=client_authorities.read_bytes() if client_authorities else None,
        require_client_auth=client_authorities is not None,
    )

"""Keeps the transport on `peer_address`."""

from collections.abc import Mapping

import psutil

from ucm.store.peer_settings import interface_of


def ucx_variables(address: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the process's variables. Of UCX_NET_DEVICES, RDMA ports such as mlx5_0:1 stay."""
    rdma_ports = [name for name in environ.get("UCX_NET_DEVICES", "").split(",") if ":" in name]
    variables = {
        "UCX_NET_DEVICES": ",".join([interface_of(address), *rdma_ports]),
        "UCX_TCP_AF_PRIO": "inet6" if ":" in address else "inet",
        "UCX_TLS": "^sm",  # Shared memory would be another way in, and would outlast a crash.
        "UCX_TCP_CONN_NB": "y",  # A peer that cannot be reached must hold up no other.
        "OPENBLAS_NUM_THREADS": "1",  # NIXL imports numpy, which would start one for each core.
        "CUDA_VISIBLE_DEVICES": "",  # The process must take no memory of the engine's GPUs.
    }
    return {"NIXL_LOG_LEVEL": "FATAL", "UCX_LOG_LEVEL": "fatal", **environ, **variables}


def check_listens_only_on(address: str) -> None:
    """Raise OSError if this process listens on any other address."""
    for each in psutil.Process().net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr.ip != address:
            raise OSError(f"NIXL would listen on {each.laddr.ip}, which is not peer_address")

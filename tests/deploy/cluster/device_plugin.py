"""A kubelet device plugin that offers the device ids in its arguments as nvidia.com/gpu.

Its few messages hold only short strings and other messages, so they are encoded by hand.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

FOLDER = Path("/var/lib/kubelet/device-plugins")
SOCKET = FOLDER / "simulated.sock"


def message(*fields):
    """Protobuf for (field number, bytes) pairs."""
    assert all(len(value) < 128 for _, value in fields)
    return b"".join(bytes([number << 3 | 2, len(value)]) + value for number, value in fields)


def list_and_watch(_, context):
    yield message(*((1, message((1, name.encode()), (2, b"Healthy"))) for name in sys.argv[1:]))
    while context.is_active():
        time.sleep(0.5)


def serve_one_kubelet():
    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        # The kubelet asks for one container at a time, and there is nothing to mount into it.
        "Allocate": grpc.unary_unary_rpc_method_handler(lambda *_: message((1, b""))),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    server.add_insecure_port(f"unix:{SOCKET}")
    server.start()
    options = [("grpc.default_authority", "localhost")]
    request = message((1, b"v1beta1"), (2, SOCKET.name.encode()), (3, b"nvidia.com/gpu"))
    try:
        with grpc.insecure_channel(f"unix:{FOLDER}/kubelet.sock", options) as channel:
            register = channel.unary_unary("/v1beta1.Registration/Register")
            register(request, wait_for_ready=True, timeout=10)
        # A kubelet that starts removes the plugins' sockets, to make them register again.
        while SOCKET.exists():
            time.sleep(0.2)
    except grpc.RpcError as error:
        print(error, flush=True)
        time.sleep(1)
    server.stop(0).wait()


if __name__ == "__main__":
    while True:
        serve_one_kubelet()

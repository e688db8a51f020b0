"""Each host sends tensors to a function on the other, which checks them and answers with others. Usage: ... PORT"""

import sys

import torch
from meeting import HOST, PEER
from payload import check, payload
from torch.distributed import rpc

SIZES = [1, 8, 4095, 65537, 1 << 20, 4 << 20]


def tensor(label, size):
    return torch.frombuffer(bytearray(payload(label, size)), dtype=torch.uint8)


def answer(question, size):
    check(f"the argument of {size} bytes", question.numpy().tobytes(), payload(("question", PEER), size))
    return tensor(("answer", HOST), size)


def main(port):
    # The basic channel sends tensors over the best transport, which is ibv. The default one opens TCP connections.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://host0:{port}", num_worker_threads=2, _channels=["basic"]
    )
    rpc.init_rpc(f"worker{HOST}", rank=HOST, world_size=2, rpc_backend_options=options)
    calls = [rpc.rpc_async(f"worker{PEER}", answer, (tensor(("question", HOST), size), size)) for size in SIZES]
    for call, size in zip(calls, SIZES, strict=True):
        check(f"the result of {size} bytes", call.wait().numpy().tobytes(), payload(("answer", PEER), size))
    rpc.shutdown()
    print(f"checked {2 * sum(SIZES)} bytes", flush=True)


main(sys.argv[1])

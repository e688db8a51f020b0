"""Each host's NIXL agent writes blocks to the other host, reads blocks from it, and notifies it of both."""

import numpy as np
from meeting import HOST, PEER, exchange, until
from nixl_cu12 import nixl_agent
from payload import check, payload

SIZES = [1, 8, 4095, 65537, 1 << 20, 4 << 20]
# The buffer has three parts: what this host offers, what it has read, and what the other has written.
PART_BYTES = sum(SIZES)
OFFERED, READ, WRITTEN = range(3)


def blocks(agent, buffer, part):
    start = buffer + part * PART_BYTES
    return agent.get_xfer_descs([(start + sum(SIZES[:index]), size, 0) for index, size in enumerate(SIZES)], "DRAM")


def transfer(agent, operation, local, remote, peer):
    request = agent.initialize_xfer(operation, local, remote, peer, operation.encode())
    agent.transfer(request)
    until(lambda: agent.check_xfer_state(request) != "PROC", f"the {operation}")
    if agent.check_xfer_state(request) != "DONE":
        raise SystemExit(f"the {operation} failed")
    request.release()
    until(lambda: agent.check_remote_xfer_done(peer, operation.encode()), f"notice of the other host's {operation}")


def main():
    agent = nixl_agent(f"agent{HOST}")
    memory = np.zeros((3, PART_BYTES), np.uint8)
    memory[OFFERED] = np.frombuffer(payload(HOST, PART_BYTES), np.uint8)
    here = memory.ctypes.data
    registration = agent.register_memory([(here, memory.nbytes, 0, "")], "DRAM")
    metadata, there = exchange("agent", (agent.get_agent_metadata(), here))
    agent.add_remote_agent(metadata)
    peer = f"agent{PEER}"

    # Only NIXL's own notification says that the other host's write has come.
    transfer(agent, "WRITE", blocks(agent, here, OFFERED), blocks(agent, there, WRITTEN), peer)
    check("the writes", memory[WRITTEN].tobytes(), payload(PEER, PART_BYTES))
    transfer(agent, "READ", blocks(agent, here, READ), blocks(agent, there, OFFERED), peer)
    check("the reads", memory[READ].tobytes(), payload(PEER, PART_BYTES))
    print(f"checked {2 * PART_BYTES} bytes", flush=True)

    exchange("done")
    agent.remove_remote_agent(peer)
    exchange("parted")
    agent.deregister_memory(registration)


main()

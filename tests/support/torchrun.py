"""torchrun, listening on loopback only.

torchrun's own store listens on every interface, whatever `--master-addr` says. Run as a program, this file is the real
torchrun, except that the store is handed a socket that is bound to 127.0.0.1.
"""

import os
import socket
import sys


def torchrun(port, nodes=1, node=0, processes=1):
    """Return the words that start one node. A program and its arguments follow them."""
    flags = (
        f"--nnodes {nodes} --node-rank {node} --nproc-per-node {processes} --master-addr 127.0.0.1 --master-port {port}"
    )
    return [sys.executable, "-P", __file__, *flags.split(), "--no-python"]


def main():
    from torch.distributed import TCPStore, run
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

    def store_on_loopback(host, port, world_size, is_master, *others, **options):
        if is_master:
            options["master_listen_fd"] = socket.create_server(("127.0.0.1", port)).detach()
        return TCPStore(host, port, world_size, is_master, *others, **options)

    static_tcp_rendezvous.TCPStore = store_on_loopback
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    run.main()


if __name__ == "__main__":
    main()

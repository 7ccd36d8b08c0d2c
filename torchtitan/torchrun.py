"""`python -m torchtitan.torchrun [torchrun's options] PROGRAM` is torchrun for one node, listening only on loopback.

torchrun's own store listens on every interface, whatever its options say.
"""

import os

from torch.distributed import run as torchrun

from torchtitan.runtime import network


def main() -> None:
    parser = torchrun.get_args_parser()
    arguments = parser.parse_args()
    if arguments.nnodes not in ("1", "1:1") or arguments.rdzv_endpoint or arguments.rdzv_backend != "static":
        parser.exit(2, "error: This command runs one node. Leave out --nnodes, --rdzv-backend and --rdzv-endpoint.\n")
    port = arguments.master_port or 0
    try:
        store = network.serve_store(network.listen(network.LOOPBACK, port))
    except OSError as error:
        parser.exit(2, f"error: Cannot listen on port {port}: {error.strerror}. Leave out --master-port.\n")
    arguments.standalone, arguments.master_addr, arguments.master_port = False, network.LOOPBACK, store.port
    os.environ |= network.loopback_settings()
    torchrun.run(arguments)


if __name__ == "__main__":
    main()

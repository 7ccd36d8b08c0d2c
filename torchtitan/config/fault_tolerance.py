"""`[fault_tolerance]`: recovery from memory, and the keys of TorchFT that PyTorch's torchtitan has there."""

from torchtitan.config.fields import Count, Name, Natural, NonNegative, Seconds, Section, key


class FaultTolerance(Section):
    enable: bool = key(False, "Keep snapshots in host memory, and recover from them when a rank or a node fails.")
    snapshot_interval: Count | None = key(
        None, "Steps between snapshots. Unset: the fewest at which their measured cost is 1% of the time."
    )
    snapshot_folder: Name | None = key(
        None, "Each launcher keeps its snapshots in a folder of its own in here. Unset: `/dev/shm`, which is memory."
    )
    node_timeout_seconds: Seconds | None = key(
        None, "A node whose launcher is silent for this long counts as lost. Unset: `process_group_timeout_ms`."
    )
    min_nodes_timeout_seconds: Seconds = key(600, "How long a job with too few nodes waits for more, before it fails.")
    process_group: Name = key("gloo", "The back end on which snapshots travel. Only `gloo` is supported.")
    process_group_timeout_ms: Natural = key(10000, "TorchFT's form of `node_timeout_seconds`.")
    replica_id: Natural = key(0, "With `group_size`, this launcher's `NODE_RANK`.")
    group_size: Natural = key(0, "Above 1, the most nodes of an elastic job in which each node is one replica.")
    min_replica_size: Natural = key(1, "With `group_size`, the fewest nodes.")
    semi_sync_method: str | None = key(None, "`local_sgd` or `diloco`.")
    sync_steps: Count = key(5, "Steps between that method's synchronisations.")
    should_quantize: bool = key(False, "Quantize what it sends.")
    fragment_sync_delay: Natural = key(0, "Steps for which a fragment's synchronisation may run behind.")
    fragment_update_alpha: NonNegative = key(0.0, "The local weights' share in a synchronised fragment.")

    @property
    def node_timeout(self) -> float:
        return self.node_timeout_seconds or max(1.0, self.process_group_timeout_ms / 1000)

"""The launcher: it starts a node's ranks, and starts them again after a failure.

Each node runs one launcher, `torchtitan train`. Only a job of one rank that may not restart needs none. An *attempt* is
one set of ranks, from their fork to their end, and a job is a series of attempts.

Once, the launcher decides what it will run (`plan.py`, and `elastic.py` if the number of nodes may change), makes a
folder for its node, and starts the fork server (`launcher.py`). That process imports PyTorch (`warm_up.py`), so that no
rank has to. Then the agent (`agent.py`) goes round these steps:

1. **Meet.** Each launcher writes its `NodeStatus` to the job's store (`membership.py`). The last to arrive works out
   the `RankAssignment`: which nodes train, in which order, and from which snapshot (`assignment.py`).
2. **Fork.** The agent forks its node's ranks (`ranks.py`), and hands each an `Attempt` (`attempt.py`). A rank runs
   `torchtitan.train.run_attempt`.
3. **Watch.** The ranks write their step and their errors to the node's `AttemptRecord`, a file in its folder
   (`runtime/attempt_record.py`). A rank that hangs is the watchdog's business, which runs inside the ranks and ends them, so
   the agent waits for a rank to exit. Meanwhile it passes on requests to stop.
4. **End.** The first launcher to see that the attempt is over posts an `AttemptOutcome` to the store. Every launcher
   then ends its ranks, since no process group can be trusted after a failure.
5. **Decide.** The outcome joins the job's `RestartHistory`, which says whether to give up (`restarts.py`). If the job
   goes on, the launchers meet again.

Snapshots (`fault_tolerance.enable`) are optional, and change this much:

- Without them, the nodes are fixed, and new ranks resume from a checkpoint. After a failure the ranks get time to
  name the culprit and to leave their stacks.
- With them, the node's folder also holds the snapshots, which the launcher serves to other nodes. Ranks are killed at
  once, so that the job recovers in seconds. Nodes may be lost, join or wait as spares. Snapshots end with the job, so
  before it gives up, one more attempt saves the newest as a checkpoint.

Under torchrun none of this runs: each rank starts at `torchtitan.train.main`.
"""

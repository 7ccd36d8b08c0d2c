"""The launcher: it starts a node's ranks, and starts them again after a failure.

Each node runs one launcher, `torchtitan train`. Only a job of one rank that may not restart needs none. An *attempt* is
one set of ranks, from their fork to their end, and a job is a series of attempts.

At its start the launcher decides what it will run (`plan.py`, and `elastic.py` if the number of nodes may change),
makes a folder for its node, and starts the fork server (`launcher.py`). That process imports PyTorch (`warm_up.py`), so
that no rank has to. The *agent* (`agent.py`) is the launcher's main loop, in the same process, and repeats these steps:

1. **Meet.** Each launcher writes its `NodeStatus` to the job's store, a `TCPStore` that node 0's launcher hosts
   (`membership.py`). The last to arrive works out the `RankAssignment`: which nodes train, in which order, and from
   which snapshot (`assignment.py`).
2. **Fork.** The agent forks its node's ranks (`ranks.py`), and hands each an `Attempt` (`attempt.py`). A rank runs
   `torchtitan.train.run_attempt`.
3. **Watch.** The ranks write their step and their errors to the node's `AttemptRecord`, a file in its folder
   (`runtime/attempt_record.py`). The watchdog, which runs inside the ranks, ends them if one hangs, so the agent only
   waits for a rank to exit. Meanwhile it passes on requests to stop.
4. **End.** The first launcher to see that the attempt is over posts an `AttemptOutcome` to the store. Every launcher
   then ends its ranks, since no process group can be trusted after a failure.
5. **Decide.** The outcome joins the job's `RestartHistory`, which says whether to give up (`restarts.py`). If the job
   goes on, the launchers meet again.

*Snapshots* (`fault_tolerance.enable`) are copies of the training state in host memory. They change this much:

- Without them, the nodes are fixed, and new ranks resume from a checkpoint. After a failure the ranks get time to
  name the culprit and to leave their stacks, unless the store is gone, without which they cannot.
- With them, the node's folder also holds the snapshots, which the launcher serves to other nodes. Ranks are killed at
  once, so that the job recovers in seconds. Nodes may be lost, join, or wait as *spares* to replace a lost one.
  Snapshots end with the job, so before it gives up, one more attempt saves the newest as a checkpoint.

An *audit* that fails (`training/audit.py`) ends the attempt with a `Corruption` in the record. The launchers then drop
the snapshots that no audit has vouched for. If the job can do without the wrong node, the history excludes it, and its
launcher stays idle. Otherwise the same ranks get one more try.

Commands that need ranks but no restarts, such as `verify`, fork them in the same way, with `ranks.run_ranks`.
Under torchrun none of this runs: each rank starts at `torchtitan.train.main`.
"""

"""Sources that are tokenised as the job trains, in an order that is the same on any number of ranks.

The way of a token:

1. `assignment.py` divides a stream's shards among a fixed number of readers, and each reader runs on one rank.
2. `blocks.py` reads a reader's shards in blocks of text, and `readers.py` tokenises those.
3. `prefetch.py` runs a rank's readers ahead of need, and holds their tokens.
4. All ranks learn the lengths of the documents, from which `schedule.py` computes the same order on each.
5. `loader.py` drives that for each step, and `token_messages.py` carries the tokens to the ranks that train on them.

`source.py` holds one stream's schedule and its saved position.
"""

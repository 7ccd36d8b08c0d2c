"""Turns the data that a job names into each step's samples.

A token goes this way from a file to a batch:

1. `spec.py` reads the configuration into one `SourceSpec` for each source. It opens nothing.
2. `data/opening.py` finds its files, through `files/` or `remote/`, and leaves out those that are held out. Text
   is read by `documents/` as a `ShardedText`, in which `chat/records.py` recognises conversations.
3. Unless it is streamed, text is tokenised once into the cache. `tokens/` reads that cache and the user's own token
   files alike, as a `Corpus`: one long sequence of tokens.
4. `data/loader.py` wraps each corpus or stream in a `Source` (`data/source.py`), which cuts it into shuffled samples:
   `indexed/` for a corpus of plain text, `chat/` for one of conversations, and `stream/` for text that is tokenised
   as it is read.
5. `schedule.py` says which samples of which sources each step takes, by the weights (`quotas.py`), the phases and
   `data.skip_steps`. It only counts, so every rank computes the same, whatever the layout.
6. `mixture.py` has the sources read this rank's part of those samples, as `Windows`. `training/feed.py` shifts them
   into inputs and labels, and moves them to the device.

Beside that path, `saved_position.py` is the form in which a checkpoint holds the position, `migrate.py` opens the
positions of earlier releases, `accounting.py` reports what is trained on and what is left out, and `held_out.py` reads
the validation sets, of which `validation_split.py` cuts some from the training data.

The words that these modules share:

    shard        a file, or another part of a source that can be opened by itself
    record       a line, row or item of a shard; or all of a plain text file
    document     the text of a record, or its conversation. A *chunk* is a whole document or a part of a long one
    reader       one of a stream's fixed number of cursors. It tokenises its shards in *blocks* of several chunks
    window       one sample's `seq_len + 1` tokens. A variable of that name holds this length
    slot         a sample's index within its step's global batch
    position     how far a job has come in its data, which a checkpoint saves
    fingerprint  a digest of a source's data. A saved position is valid only while that is the same
"""

from torchtitan.data.registry import register_dataset

__all__ = ["register_dataset"]

"""Turns the data that a job names into each step's samples.

A token goes this way from a file to a batch:

1. `spec.py` reads the configuration into one `SourceSpec` for each source. It opens nothing.
2. `data/opening.py` finds its files, through `files/` or `remote/`, and leaves out those that are held out. Text
   is read by `documents/` as a `ShardedText`, in which `chat/records.py` recognises conversations.
3. Unless it is streamed, text is tokenised once into the cache. `tokens/` reads that cache and the user's own token
   files alike, as a `Corpus`: all of its tokens end to end. `fim/` rearranges documents as they are tokenised.
4. `data/loader.py` wraps each corpus or stream in a `Source` (`data/source.py`), which cuts it into shuffled samples:
   `indexed/` for a corpus of plain text, `chat/` for one of conversations, and `stream/` for text that is tokenised
   as it is read.
5. `schedule.py` says which samples of which sources each step takes, by the weights (`quotas.py`), the phases and
   `data.skip_steps`. It only counts, so every rank computes the same, whatever the layout.
6. `mixture.py` has the sources read this rank's part of those samples, as a `SampleBatch`. `training/feed.py` shifts
   them into inputs and labels, and moves them to the device.

Beside that path, `saved_position.py` is the form in which a checkpoint holds the position, `migrate.py` opens the
positions of earlier releases, `accounting.py` reports what is trained on and what is left out, and `held_out.py` reads
the validation sets, of which `validation_split.py` cuts some from the training data.

The words that these modules share:

    shard        a file, or another part of a source that can be opened by itself
    record       a line, row or item of a shard; or all of a plain text file
    document     the text of a record, or its conversation. A *chunk* is a whole document or a part of a long one
    reader       one of a stream's fixed number of cursors. It tokenises its shards in *blocks* of several chunks
    sample       one row of a step: `seq_len + 1` tokens, which is its `sample_len`. A source numbers its samples in the
                 order in which it gives them
    sequence     a sample's tokens at their fixed place in a corpus. Each epoch's shuffle gives each sample a sequence
    slot         a sample's index within its step's global batch
    position     how far a job has come in its data, which a checkpoint saves
    fingerprint  a digest of a source's data. A saved position is valid only while that is the same

Four words say why data is not trained on:

    skipped      a step's samples that `data.skip_steps` names; also a record with no text, or with no answer that fits
    lost         tokens that fill no sample, or answers that do not fit one
    excluded     a held-out file that a resumed run began with. It keeps its place in the order, and is never read
    omitted      data that one epoch leaves out, since a resumed run has had it or skips it in another order
"""

from torchtitan.data.registry import register_dataset

__all__ = ["register_dataset"]

"""The keys of `[data]`, and of the loaders."""

from typing import Literal

from torchtitan.config.fields import Count, Fraction, Name, Natural, NonNegative, Positive, Section, Size, key

TokenDtype = Literal["uint16", "uint32"]


class Dataloader(Section):
    num_workers: Natural = key(0, "Processes that read and tokenise streams on each rank. 0: a thread does.")
    persistent_workers: bool = key(False, "Workers always last for the whole run.")
    pin_memory: bool = key(False, "Batches for a GPU are always pinned.")
    prefetch_factor: Count | None = key(None, "Steps that the readers of a stream keep ahead. Unset: 2.")


class Source(Section):
    path: Name | None = key(None, "As `training.dataset_path`.")
    dataset: Name | None = key(None, "As `training.dataset`.")
    weight: NonNegative = key(1.0, "Its share of the samples, relative to the others. It may be 0.")
    text_field: Name | None = key(None, "Replaces `data.text_field`.")
    name: Name | None = key(None, "For the metrics and for `phases`. Unset: the dataset or the path.")
    token_dtype: TokenDtype | None = key(None, "Replaces `data.token_dtype`.")


class Data(Section):
    shuffle: bool = key(True, "A new order each epoch. False: samples in the order of the files.")
    shuffle_buffer: Size = key(1000, "Documents of a streamed dataset, from all of its readers, shuffled at a time.")
    stream_readers: Count | None = key(
        None, "Shards of a stream that are read at once, in the whole job. Unset: 64, or 1 without `shuffle`."
    )
    text_field: Name = key("text", "The field or column that holds the text.")
    messages_field: Name = key("messages", "A record with this field or column, and no text, is a conversation.")
    chat_template: Name | None = key(
        None, "A file of Jinja, a tokenizer's folder, the template itself, or `chatml`. Unset: the tokenizer's."
    )
    chat_date: Name | None = key(
        None, 'The date that a chat template sees, such as `"2025-01-31"`. Unset: the day on which the run began.'
    )
    special_tokens: list[Name] | None = key(
        None, "The special tokens that text may spell. Unset: all but those that give a sample its structure."
    )
    max_lost_fraction: Fraction = key(
        0.05, "The share of a source's assistant's tokens that may be left out before the job is refused or stops."
    )
    cache_dir: Name | None = key(None, "Where tokenised text is kept. Unset: `torchtitan` in the user's cache folder.")
    download_cache_gb: Positive = key(20.0, "The most that each node keeps of remote files, in `cache_dir`.")
    document_masking: bool = key(False, "Attention and positions restart at each document.")
    streaming: bool = key(False, "Stream files of text, with no token cache. Hub datasets always stream.")
    token_dtype: TokenDtype | None = key(None, "Of the ids in token files that have no header.")
    keep_duplicate_files: bool = key(False, "A file counts once for each link that reaches it, and not just once.")
    skip_steps: list[Count | str] = key(
        [], 'Steps, or ranges such as `"120-125"`, whose samples are passed over. Numbered as in a run that skips none.'
    )
    sources: list[Source] = key([], "A mixture, in place of `training.dataset` and `dataset_path`.")

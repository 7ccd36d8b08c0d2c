"""The keys of `[data]`, and of the loaders."""

from typing import Literal

from torchtitan.config.fields import Count, Name, Natural, NonNegative, Section, Size, key

TokenDtype = Literal["uint16", "uint32"]


class Dataloader(Section):
    num_workers: Natural = key(0, "Loader processes for each stream on each rank. 0: a thread reads ahead.")
    persistent_workers: bool = key(False, "Workers always last for the whole run.")
    pin_memory: bool = key(False, "Batches for a GPU are always pinned.")
    prefetch_factor: Count | None = key(None, "Samples that each worker prefetches per stream reader. Unset: 2.")


class Source(Section):
    path: Name | None = key(None, "As `training.dataset_path`.")
    dataset: Name | None = key(None, "As `training.dataset`.")
    weight: NonNegative = key(1.0, "Its share of the samples, relative to the others. It may be 0.")
    text_field: Name | None = key(None, "Replaces `data.text_field`.")
    name: Name | None = key(None, "For the metrics and for `phases`. Unset: the dataset or the path.")
    token_dtype: TokenDtype | None = key(None, "Replaces `data.token_dtype`.")


class Data(Section):
    shuffle: bool = key(True, "A new order each epoch. False: samples in the order of the files.")
    shuffle_buffer: Size = key(1000, "Documents that each reader of a streamed dataset holds and shuffles at a time.")
    text_field: Name = key("text", "The field or column that holds the text.")
    cache_dir: Name | None = key(None, "Where tokenised text is kept. Unset: `torchtitan` in the user's cache folder.")
    document_masking: bool = key(False, "Attention and positions restart at each document.")
    streaming: bool = key(False, "Stream files of text, with no token cache. Hub datasets always stream.")
    token_dtype: TokenDtype | None = key(None, "Of the ids in token files that have no header.")
    skip_steps: list[Count | str] = key(
        [], 'Steps, or ranges such as `"120-125"`, whose samples are passed over. Numbered as in a run that skips none.'
    )
    sources: list[Source] = key([], "A mixture, in place of `training.dataset` and `dataset_path`.")

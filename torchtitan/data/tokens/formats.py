"""Tells a token file's format, and opens it as it is: ours, NumPy's, Megatron's, llm.c's, datatrove's, or plain ids."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchtitan.config.schema import TokenDtype
from torchtitan.data.files.listing import MANIFEST, TOKEN_FILE, mask_of, sibling
from torchtitan.data.tokens.declared_tokenizer import GPT2, LLAMA3, DeclaredTokenizer, declared_tokenizer
from torchtitan.data.tokens.disk_array import DiskArray, StampedFile
from torchtitan.data.tokens.folder_reader import TokenFolder
from torchtitan.data.tokens.parts import check_parts
from torchtitan.data.tokens.token_file import IndexedFile, MegatronFile, Separators, TokenFile, UnindexedFile
from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.progress import advance
from torchtitan.storage.errors import reading
from torchtitan.storage.locations import user_path
from torchtitan.storage.text import read_small_text
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.loading import is_packaged

_NUMPY_MAGIC = b"\x93NUMPY"
_MEGATRON_MAGIC = b"MMIDIDX\x00\x00"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, entries of the document index
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER, _LLMC_HEADER_BYTES = struct.Struct("<3i"), 1024  # magic, version, tokens
# By magic: the version, the dtype and the tokenizer.
_LLMC_FORMATS = {20240520: (1, "<u2", GPT2), 20240801: (7, "<u4", LLAMA3)}
# It names these `.bin` too.
_LLMC_OTHERS = {20240326: "a GPT-2 model", 20240803: "a Llama 3 model", 20240328: "a tokenizer", 20240522: "a task"}
_OFFSET = np.dtype("<i8")
_SNIFFED_TOKENS = 2048


def open_token_files(
    location: str, paths: Sequence[Path], tokenizer: Tokenizer, dtype: TokenDtype | None
) -> list[TokenFile]:
    """Opens `paths`, which are the files at `location`. `dtype` is for those that do not state their own."""
    files = [_open(path, tokenizer, dtype) for path in paths]
    parts = {file.folder: file.manifest.part for file in files if isinstance(file, TokenFolder) and file.manifest.part}
    if user_path(location) not in (paths[0], paths[0].parent):  # a part that is named by itself may be used alone
        check_parts(parts)
    for file in files:
        if mask := mask_of(file.tokens.path):
            file.counted = _loss_mask(mask, file.tokens)
    return files


def _loss_mask(path: Path, tokens: DiskArray) -> DiskArray:
    """Opens a mask with a byte for each token, which is 0 if the loss leaves it out. It may have NumPy's header."""
    with reading(path):
        file = StampedFile.at(path)
        has_header = file.read(0, len(_NUMPY_MAGIC)) == _NUMPY_MAGIC
        mask = _numpy(file, kinds="iub") if has_header else DiskArray(file, np.dtype("u1"), file.size)
    if mask.length != tokens.length:
        raise InputError(
            f"The loss mask {path} has {mask.length:,} entries, but {tokens.path.name} has {tokens.length:,} tokens. "
            "Copy both again; if the ids have no header, check data.token_dtype."
        )
    return mask


def _open(path: Path, tokenizer: Tokenizer, dtype: TokenDtype | None) -> TokenFile:
    advance()  # a corpus may have a million files
    with reading(path):
        if path.name == TOKEN_FILE and path.with_name(MANIFEST).exists():
            return TokenFolder(path.parent)
        file, suffix = StampedFile.at(path), path.suffix.lower()
        if suffix == ".ds":
            return _datatrove(file, tokenizer, dtype)
        if suffix == ".bin" and (index := sibling(path, ".idx")).exists():
            return _megatron(file, StampedFile.at(index))
        head = file.read(0, _LLMC_HEADER.size)
        if head.startswith(_NUMPY_MAGIC):
            return UnindexedFile(_numpy(file), _separators_of(tokenizer))
        if len(head) == _LLMC_HEADER.size and _LLMC_HEADER.unpack(head)[0] in (*_LLMC_FORMATS, *_LLMC_OTHERS):
            return _llmc(file, tokenizer, *_LLMC_HEADER.unpack(head))
        lacks = "no NumPy header" if suffix == ".npy" else f"no header, and has no {path.stem}.idx beside it,"
        return UnindexedFile(_plain(file, dtype, lacks), _separators_of(tokenizer), needs_dtype=True)


def _separators_of(tokenizer: Tokenizer) -> Separators:
    return Separators(tokenizer.bos_id, tokenizer.eos_id)


def _plain(file: StampedFile, dtype: TokenDtype | None, lacks: str) -> DiskArray:
    if not file.size:
        raise InputError(f"{file.path} is empty. Copy it again, or remove it.")
    if dtype is None:
        raise InputError(
            f'{file.path} has {lacks} to give the size of its ids. Set data.token_dtype to "uint16" or "uint32", as '
            "the program that wrote it did."
        )
    stored = np.dtype(dtype).newbyteorder("<")
    if file.size % stored.itemsize:
        raise InputError(
            f"{file.path} has {file.size:,} bytes, which is no whole number of {dtype} ids. Check data.token_dtype, "
            "or copy the file again."
        )
    tokens = DiskArray(file, stored, file.size // stored.itemsize)
    # The opposite mistake gives ids outside any vocabulary. This one would train in silence.
    if dtype == "uint16" and tokens.length >= 64:
        first = tokens.read(0, min(tokens.length, _SNIFFED_TOKENS))
        if first[1::2].max() < 4 and len(np.unique(first[::2])) > 16:
            logger.warning(
                f"Every second id in {file.path} is near 0, as when uint32 ids are read as uint16. Check "
                "data.token_dtype."
            )
    return tokens


def _numpy(file: StampedFile, kinds: str = "iu") -> DiskArray:
    try:
        tokens = np.lib.format.open_memmap(file.path, mode="r")
    except OSError:
        raise
    except Exception as error:  # a damaged header fails in many ways
        raise InputError(f"{file.path} is cut short or not a NumPy array of integers: {error}.") from None
    if tokens.ndim != 1 or tokens.dtype.kind not in kinds:
        raise InputError(
            f"{file.path} holds {tokens.dtype} of shape {tokens.shape}, but a token file is one-dimensional integers."
        )
    return DiskArray(file, tokens.dtype, len(tokens), tokens.offset)


def _llmc(file: StampedFile, tokenizer: Tokenizer, magic: int, version: int, count: int) -> TokenFile:
    """llm.c puts one token before each document, and none after it."""
    if magic in _LLMC_OTHERS:
        raise InputError(
            f"{file.path} is llm.c's file of {_LLMC_OTHERS[magic]}, not of tokens. Leave it out by a glob."
        )
    known, dtype, declared = _LLMC_FORMATS[magic]
    if version != known or count < 0:
        raise InputError(f"{file.path} has an llm.c header that is damaged, or not of version {known}. Make it again.")
    tokens = DiskArray(file, np.dtype(dtype), count, _LLMC_HEADER_BYTES)
    tokens.check_size("its llm.c header")
    if declared.known_token and (declared.matches(tokenizer) or is_packaged(tokenizer)):
        opened = UnindexedFile(tokens, Separators(declared.known_token[1], None, from_file=True))
    else:  # other programs write this header over their own tokenizer's ids, and a job may accept that
        opened = UnindexedFile(
            tokens, Separators(tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id, None)
        )
    opened.declared = declared
    return opened


def _megatron(file: StampedFile, index: StampedFile) -> TokenFile:
    header = index.read(0, _MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\xff")
    magic, version, code, sequences, entries = _MEGATRON_HEADER.unpack(header)
    if magic != _MEGATRON_MAGIC or version != 1 or code not in _MEGATRON_DTYPES:
        raise InputError(f"{index.path} is not a Megatron index of version 1 over integer tokens.")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    lengths = DiskArray(index, np.dtype("<i4"), sequences, _MEGATRON_HEADER.size)
    pointers = DiskArray(index, _OFFSET, sequences, lengths.end)
    documents = DiskArray(index, _OFFSET, entries, pointers.end)
    if index.size < documents.end:
        raise InputError(f"{index.path} is cut short: its header promises {sequences:,} sequences. Copy it again.")
    count = pointers.item(sequences - 1) // dtype.itemsize + lengths.item(sequences - 1) if sequences else 0
    tokens = DiskArray(file, dtype, count)
    tokens.check_size(index.path.name)
    return MegatronFile(tokens, pointers, documents)


def _datatrove(file: StampedFile, tokenizer: Tokenizer, dtype: TokenDtype | None) -> TokenFile:
    """`.index` has the end of each document. Either that or `.metadata` gives the size of an id."""
    index, metadata = (Path(f"{file.path}{suffix}") for suffix in (".index", ".metadata"))
    tokens, declared = _described(file, metadata) if metadata.exists() else (None, None)
    opened: TokenFile
    if index.exists():
        opened = _indexed(file, index, tokens)
    elif tokens and declared == GPT2 and declared.known_token:  # which has only one special token
        opened = UnindexedFile(tokens, Separators(None, declared.known_token[1], from_file=True))
    elif tokens:
        opened = UnindexedFile(tokens, _separators_of(tokenizer))
    else:
        plain = _plain(file, dtype, "neither .index nor .metadata beside it")
        opened = UnindexedFile(plain, _separators_of(tokenizer), needs_dtype=True)
    opened.declared = declared
    return opened


def _indexed(file: StampedFile, index: Path, tokens: DiskArray | None) -> TokenFile:
    listing = StampedFile.at(index)
    ends = DiskArray(listing, _OFFSET, listing.size // _OFFSET.itemsize)
    count = ends.item(ends.length - 1) if ends.length else 0
    tokens = tokens or DiskArray(file, np.dtype("<u4" if file.size == 4 * count else "<u2"), count)
    if ends.end != listing.size or tokens.length != count or tokens.end != file.size:
        raise InputError(
            f"{file.path} has {file.size:,} bytes, which does not fit the {count:,} tokens of {index.name}. Copy both "
            "again."
        )
    return IndexedFile(tokens, ends, first_is_implied=True)


def _described(file: StampedFile, metadata: Path) -> tuple[DiskArray, DeclaredTokenizer | None]:
    """Reads datatrove's metadata: a line with the tokenizer, `|` and an id's bytes, and one with the token count."""
    name, count, *_ = *read_small_text(metadata, "datatrove's metadata", 2**16).splitlines(), "", ""
    # With no size it is 2, as for datatrove itself. The number of tokens checks that.
    size = name.rpartition("|")[2].strip() if "|" in name else "2"
    if size not in ("2", "4") or not count.strip().isdecimal() or len(count) > 20:
        raise InputError(f"{metadata} does not give a token size of 2 or 4 and a number of tokens. Copy it again.")
    tokens = DiskArray(file, np.dtype(f"<u{size}"), int(count))
    tokens.check_size(metadata.name)
    return tokens, declared_tokenizer(name.partition("|")[0].strip(), narrow_ids="|" in name and size == "2")

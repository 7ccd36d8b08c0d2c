"""The same documents in each format, and files that must be refused."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import zstandard

from tests.data.corpora import documents, jsonl
from torchtitan.data.files.listing import find_files

TEXTS = ["Plain.", 'Café; "quoted", with\ta tab', "Two\n\nparagraphs 🙂", "NA", "text"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = jsonl(TEXTS)


def table(texts=TEXTS, header=("id", "text"), **dialect):
    output = io.StringIO()
    rows = [[text if name.strip().lower() == "text" else index for name in header] for index, text in enumerate(texts)]
    csv.writer(output, lineterminator="\n", **dialect).writerows([header, *rows])
    return output.getvalue()


def columns(write, column=TEXTS, name="text"):
    output = io.BytesIO()
    write(pa.table({"id": range(len(column)), name: column}), output)
    return output.getvalue()


def arrow_stream(content, output):
    with pa.ipc.new_stream(output, content.schema) as writer:
        writer.write_table(content, max_chunksize=2)


def parquet(content, output):
    pq.write_table(content, output, row_group_size=2)


def long_window(content):
    """As `zstd --long=31` writes from a pipe."""
    options = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=options).compressobj()
    return packer.compress(content) + packer.flush()


SAME = {
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.bz2": bz2.compress(jsonl(TEXTS[:2]).encode()) + bz2.compress(jsonl(TEXTS[2:]).encode()),
    "long.jsonl.zst": long_window(LINES.encode()),
    "described.json": json.dumps({"about": "An export of articles", "data": RECORDS}),
    "articles.json": json.dumps({"version": "v1.1", "articles": RECORDS}),
    "a.jsonl": LINES,
    "UPPER.JSONL": LINES,
    "mark.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "unmarked.jsonl": LINES.encode("utf-16-be"),
    "blank.jsonl": "\n \n" + LINES.replace("\n", "\n\n"),
    "unended.jsonl": LINES.strip(),
    "nulls.jsonl": jsonl([None, *TEXTS[:2], "", " ", *TEXTS[2:]]),
    "absent.jsonl": '{"url": "http://a"}\n' + jsonl(TEXTS[:2]) + '{}\n{"id": 7, "url": "a b"}\n' + jsonl(TEXTS[2:]),
    "absent.json": json.dumps([{"id": "first"}, *RECORDS, {}]),
    "joined.jsonl": "\ufeff" + jsonl(TEXTS[:2]) + "\ufeff" + jsonl(TEXTS[2:]),
    "case.jsonl": LINES.replace('{"text"', '{"Text "'),
    "lines.json.gz": gzip.compress(LINES.encode()),
    "unpacked.json.gz": LINES,
    "a.jsonl.zst": zstandard.compress(jsonl(TEXTS[:2]).encode()) + zstandard.compress(jsonl(TEXTS[2:]).encode()),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "objects.json": "".join(json.dumps(record, indent=1) + "\n" for record in RECORDS),
    "a.csv": table(),
    "excel.CSV": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolon.csv": "sep=;\n" + table(delimiter=";"),
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "tabs.csv": table(delimiter="\t"),
    "quoted.csv": table(header=("ID", " Text"), quoting=csv.QUOTE_ALL),
    "title.csv": "Articles, as exported on Monday\n,\n" + table(),
    "word.csv": "Text\n" + table(),
    "padded.csv": "Text,\n,\n" + table(),
    "phrase.csv": "Corpus, text, and labels\n" + table(),
    "notes.csv": "Source,Wikipedia\nDate,2024\n\n" + table(),
    "broken.csv": table(header=("row\nnumber", "text", "another\nnumber")),
    "pandas.csv": table(["", *TEXTS], header=("", "text")),
    "alone.csv": table(header=("text",)),
    "gaps.csv": table([TEXTS[0], "", *TEXTS[1:]]) + "\n,\n",
    "twice.csv": table(TEXTS[:2]) + table(TEXTS[2:]),
    "a.csv.gz": gzip.compress(table().strip().encode()),
    "a.parquet": columns(parquet),
    "a.parquet.gzip": columns(lambda content, output: pq.write_table(content, output, compression="gzip")),
    "nulls.parquet": columns(parquet, [None, *TEXTS, ""], "TEXT"),
    "bytes.parquet": columns(parquet, [text.encode() for text in TEXTS]),
    "dictionary.parquet": columns(parquet, pa.array(TEXTS).dictionary_encode()),
    "stream.arrow": columns(arrow_stream),
    "file.arrow": columns(pyarrow.feather.write_feather),
}
MANY = jsonl(documents(3000)).encode()
BAD = {
    "cut.jsonl.xz": (lzma.compress(MANY)[:-2000], "after line .* ended before"),
    "cut.jsonl.bz2": (bz2.compress(MANY)[:-2000], "ended before"),
    "damaged.jsonl.xz": (lzma.compress(MANY)[:100] + bytes(2000), "Corrupt"),
    "damaged.jsonl.zst": (zstandard.compress(MANY) + b"more than a frame", "zstd"),
    "russian.txt": ("Привет мир".encode("utf-16-le"), "at byte 13. It has a NUL"),
    "chinese.txt": ("一个人\n".encode("utf-16-le"), "at byte 0. It has a NUL"),
    "nul.txt": ("Ā a\0b".encode("utf-16"), "at byte 8. It has a NUL"),
    "stray.tsv": ('id\ttext\n1\t"Wait\n2\tfor\n3\tme"\n4\tnow\n', "line 2: the table has two readings up to line 4"),
    "inches.tsv": ('text\tsize\n"Wide\t12"\n', "line 2: the table has two readings"),
    "post.jsonl": ('{"body": "A post", "comments": [{"text": "Nice"}]}', "line 1: .*two readings.*to 'body'"),
    "post.json": ('{\n"body": "A post",\n"comments": [{"text": "Nice"}]}', "two readings"),
    "cut.jsonl": (LINES[:-8], "line 5: the record is cut short"),
    "middle.jsonl": (LINES.replace('"NA"', "NA"), "line 4: the record"),
    "two.jsonl": (LINES.replace("\n", "", 1), "line 1: .*More follows"),
    "column.jsonl": ('\n{"body": "a", "id": 1}', "line 2: .*data.text_field to 'body' or 'id'"),
    "renamed.jsonl": (LINES + '{"body": "Words", "url": "x"}', "line 6: there is no 'text' column"),
    "number.jsonl": (LINES + '{"text": 3}', "line 6: 'text' is 3, not text"),
    "deep.jsonl": ('{"text": "a", "b": ' + "[" * 101 + "]" * 101 + "}", "line 1: .*limit of 100 levels"),
    "deeper.json": ("[" * 10**6, "limit of 100 levels"),
    "digits.jsonl": ('{"text": "a", "b": ' + "1" * 5000 + "}", "too many digits"),
    "digits.json": ('[{"text": "a", "b": ' + "1" * 5000 + "}]", "too many digits"),
    "comma.json": ('[\n"a",\n"b"\n"c"]', "line 4: the record is cut short or is not JSON"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:-12], "line 18: the record is cut short"),
    "unclosed.json": (json.dumps(RECORDS)[:-1], "ends before its array"),
    "latin.jsonl": (MANY + b'{"text": "\xe9"}', f"at byte {len(MANY) + 10}\\."),
    "latin.txt": (b"\xef\xbb\xbfcaf\xe9 au lait", r"at byte 6\."),
    "latin.txt.zst": (zstandard.compress(MANY + b"\xe9 "), f"at byte {len(MANY)} of its decompressed"),
    "cut.jsonl.gz": (gzip.compress(MANY)[:-2000], "after line .* ended before"),
    "cut.jsonl.zst": (zstandard.compress(MANY)[:-2000], "Truncated"),
    "column.csv": ("A title\ntype;body\ntext;a\n", "line 2: .*data.text_field to 'type' or 'body'"),
    "kinds.csv": (",The body,kind\n0,Hello.,text\n1,Day.,image\n", "line 1: .*text_field to 'The body' or 'kind'"),
    "wide.csv": ("id,text\n1,a\n2,b, c\n", "line 3: the row has 3 cells"),
    "quote.csv": ('id,text\n1,a\n2,"b\nc', "line 3: the row is cut short"),
    "cut.csv": ("id,text,label\n1,a,x\n2,b", "line 3: the row has 2 cells"),
    "column.parquet": (columns(parquet, name="body"), "data.text_field to 'id' or 'body'"),
    "number.parquet": (columns(parquet, [1]), "row 1: 'text' is 1"),
    "cut.parquet": (columns(parquet)[:-9], "cut short"),
    "cut.arrow": (columns(arrow_stream)[:-20], "row 5: .*cut short"),
}


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return find_files(str(folder / name))[0]

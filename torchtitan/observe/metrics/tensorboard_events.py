"""Reports as TensorBoard's events.

`SummaryWriter` writes from a thread, which a full disk ends with a traceback and in the middle of a record.
"""

import contextlib
import io
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchtitan.observe.metrics.row import Report
from torchtitan.observe.outputs import Output, RecordFile


@contextlib.contextmanager
def tensorboard_sink(folder: Path) -> Iterator[Callable[[Report], None]]:
    output = Output(f"TensorBoard's events in {folder}")
    path = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
    with output.opening(f"metrics.save_tb_folder: cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        path.touch()
    file = RecordFile(path, output)
    file.append(_record(file_version="brain.Event:2"))

    def write(report: Report) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in report.tags().items()]
        file.append(_record(step=report.step, summary={"value": values}))

    try:
        yield write
    finally:
        file.flush()


def _record(**fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    framed = io.BytesIO()
    RecordWriter(framed).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return framed.getvalue()

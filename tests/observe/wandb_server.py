"""As much of the W&B server as its client needs to start, resume and finish a run, on loopback."""

import collections
import contextlib
import gzip
import http.server
import json
import threading


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body)
        if self.path.endswith("file_stream"):
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.runs[self.path.split("/")[-2]] += map(json.loads, lines)
            self.reply({})
        elif "upsertBucket" in request["query"] and self.server.refuses_runs:
            self.reply({"errors": [{"message": "the project is locked"}]}, 400)
        else:
            self.reply({"data": self.answer(request["query"], request.get("variables") or {})})

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.reply({})

    def answer(self, query, variables):
        name, runs = variables.get("name"), self.server.runs
        if "upsertBucket" in query:
            project = {"id": "1", "name": "torchtitan", "entity": {"id": "1", "name": "team"}}
            bucket = {"id": name, "name": name, "displayName": name, "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "historyTail" in query and runs.get(name):
            bucket = {"id": name, "name": name, "config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
            bucket |= {"historyLineCount": len(runs[name]), "eventsLineCount": 0, "logLineCount": 0}
            bucket |= {"historyTail": json.dumps([json.dumps(runs[name][-1])]), "eventsTail": "[]"}
            return {"model": {"id": "1", "name": "torchtitan", "bucket": bucket}}
        if "createRunFiles" in query:
            url = f"http://127.0.0.1:{self.server.server_port}/upload"
            files = [{"name": file, "uploadUrl": url} for file in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}
        return {}

    def reply(self, document, status=200):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def wandb_server():
    """Its `runs` has the rows that have arrived, by run id."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.runs, server.refuses_runs = collections.defaultdict(list), False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

"""A program that is started and answers like llama.cpp, vLLM or SGLang, and runs no model.

Every draft has one token accepted. Each start appends its arguments and process ids to the file in JOURNAL. FAULT is
`WHAT:WORD`, and strikes a server that has WORD among its arguments.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COUNTERS = {
    "llama.cpp": ("llamacpp:spec_decode_num_drafts_total", "llamacpp:spec_decode_num_accepted_tokens_total"),
    "vllm": ("vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_total"),
    "sglang": ("sglang:spec_verify_calls_total", "sglang:unused_total"),
}
VERSIONS = {"llama.cpp": "version: {} (build 7)", "vllm": "INFO 01-01 starting\n{}", "sglang": "sglang version: {}"}
engine, *arguments = sys.argv[1:]
fault, _, word = os.environ.get("FAULT", ":").partition(":")
if word not in " ".join(arguments):
    fault = ""
drafts = any(each.startswith("--spec") for each in arguments) and fault != "idle"
counts = Counter()
lock = threading.Lock()


def journal(**entry):
    with lock, open(os.environ["JOURNAL"], "a") as file:
        file.write(json.dumps(entry) + "\n")


class Handler(BaseHTTPRequestHandler):
    def reply(self, text):
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        lines = []
        for name in COUNTERS[engine]:  # as two replicas
            lines += [f"# TYPE {name} counter", f'{name}{{n="0"}} {counts[name]}', f'{name}{{n="1"}} 5']
        self.reply("\n".join(lines) + "\n")

    def do_POST(self):
        if self.path.startswith("/flush_cache"):
            return self.reply("")
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        journal(request=request)
        if fault == "crash":
            print("RuntimeError: CUDA out of memory. Tried to allocate 2 GiB", flush=True)
            os._exit(1)
        if fault == "hang":
            time.sleep(600)
        tokens = request["max_tokens"]
        if drafts:
            with lock:
                counts.update(dict(zip(COUNTERS[engine], (tokens // 2, (tokens - 1) // 2), strict=True)))
        text = f"{request['prompt']}{fault == 'differ' and len(request['prompt']) % 2 == 1}"
        self.reply(json.dumps({"choices": [{"text": text}], "usage": {"completion_tokens": tokens}}))

    def log_message(self, *_):
        pass


if arguments in (["--version"], ["version"]):
    print(VERSIONS[engine].format(os.environ.get("VERSION", "1.2.3")))
else:
    worker = subprocess.Popen(["sleep", "600"])
    journal(arguments=arguments, pids=[os.getpid(), worker.pid])
    if fault == "start":
        sys.exit(
            "WARNING ImportError: harmless\nValueError: the head size is wrong. See above\nRuntimeError: it failed"
        )
    if fault == "mute":
        time.sleep(600)
    assert arguments[-4:-1] == ["--host", "127.0.0.1", "--port"]
    ThreadingHTTPServer(("127.0.0.1", int(arguments[-1])), Handler).serve_forever()

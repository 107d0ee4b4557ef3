"""`--model-config owner/name`, through the real client and a hub on loopback."""

import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from patcher.lab.sim.estimate.config import read_config

CASES = Path(__file__).with_name("model_cases")
SHOW = """
import sys
from patcher.errors import UserError
from patcher.lab.sim.estimate.config import find_config
for model in sys.argv[1:]:
    try:
        config = find_config(model)
        print(config.name, config.get("quantization_config"))
    except UserError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _owner, model, *_, name = self.path.split("/")
        file = CASES / model / name
        self.body = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if self.body else 404)
        if not self.body:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", sha1(self.body).hexdigest())
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)


def test_a_name_gives_what_its_folder_gives(tmp_path):
    models = ["owner/sidecar_quant", "owner/mixed_quant", "owner/absent", "local/mixed_quant"]
    (tmp_path / "local").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        command = [sys.executable, "-c", SHOW, *models]
        shown = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        hub.shutdown()
    *found, absent, local = shown.stdout.splitlines()
    folders = [read_config(CASES / name) for name in ("sidecar_quant", "mixed_quant")]
    assert found == [f"{each.name} {each.get('quantization_config')}" for each in folders]
    assert absent.startswith("owner/absent is not a path here")
    assert local.startswith("cannot read local/mixed_quant")

"""Outside tools that users point at gpulb."""

import json
import re
import subprocess

from tests.real import programs
from tests.real.clients import fetch
from tests.real.engines import MODEL

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_promtool_finds_no_fault_in_the_metrics(serve, llamas):
    promtool = programs.debian("promtool", package="prometheus")
    gpulb = serve(*llamas)
    chat = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    for path, body, status in [
        ("/v1/chat/completions", chat, 200),
        ("/v1/chat/completions", chat | {"stream": True}, 200),
        ("/v1/chat/completions", {"model": MODEL}, 400),
        ("/slots", None, 404),
    ]:
        assert fetch(gpulb.url + path, body).status == status

    metrics = fetch(f"{gpulb.admin_url}/metrics").body.decode()
    for name in ("requests_total", "tokens_total", "time_to_first_token_seconds_count"):
        assert re.search(rf"^gpulb_{name}\S* [1-9]", metrics, re.MULTILINE), name
    check = subprocess.run(
        [promtool, "check", "metrics"], input=metrics, capture_output=True, text=True
    )
    assert (check.returncode, check.stdout + check.stderr) == (0, "")


def test_aiperf_sees_no_error(serve, llamas, tmp_path):
    aiperf = programs.pypi("aiperf==0.13.0") / "aiperf"
    requests = 12
    programs.run(
        *(aiperf, "profile", "--url", serve(*llamas).url, "--endpoint-type", "chat", "--streaming"),
        *("--model", MODEL, "--tokenizer", TOKENIZER, "--isl", "16", "--osl", "8"),
        *("--request-count", str(requests), "--concurrency", "6"),
        *("--workers-max", "1", "--record-processors", "1", "--ui", "none"),
        *("--no-gpu-telemetry", "--no-server-metrics", "--artifact-dir", tmp_path),
    )
    report = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    assert report["error_summary"] == []
    assert report["request_count"]["avg"] == requests
    assert report["total_usage_completion_tokens"]["avg"] >= requests

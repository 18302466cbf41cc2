import json
import sys
from pathlib import Path

import pytest

from tests.commands import run


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm_completes_a_benchmark_and_gets_the_lengths_it_asks_for(url, route, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={url},request_format={route}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=4",
        "--data": "kind=synthetic_text,prompt_tokens=24,output_tokens=8",
        "--output": "kind=json,path=report.json",
    }
    program = Path(sys.executable).with_name("guidellm")
    run(program, "run", "--disable-progress", *(part for pair in options.items() for part in pair), cwd=tmp_path)
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 4
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])

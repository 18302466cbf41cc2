"""What to write here for the flags and commands that people know from vLLM, llama-server and Ollama."""

from collections.abc import Collection
from difflib import get_close_matches

_MODEL = "--model -m -hf -hfr --hf-repo --hf-file -hff --model-path"
# Ours, with theirs. A command that lacks ours goes on to the remarks.
OURS = {
    "--model": _MODEL,
    "--context-length": "--max-model-len -c --ctx-size --num-ctx",
    "--max-running": "--max-num-seqs -np --parallel --num-parallel",
    "--max-waiting": "--max-queue",
    "--step-tokens": "--max-num-batched-tokens -b --batch-size -ub --ubatch-size --num-batch",
    "--gpu-memory-fraction": "--gpu-memory-utilization",
    "--cache-tokens": "--num-gpu-blocks-override --kv-cache-memory-bytes -cram --cache-ram",
    "--device": "-ngl --gpu-layers --n-gpu-layers -dev --num-gpu",
    "--threads": "-t -tb --threads-batch --num-thread",
    "--quantize": "--quantization -q",
    "--lora": "--lora-modules --enable-lora",
    "--draft-model": "--speculative-config --speculative-model -md --model-draft --spec-draft-model -hfd",
    "--no-prefix-cache": "--no-enable-prefix-caching --no-cache-prompt",
    "--no-model-defaults": "--generation-config",
    "--chat-template": "--chat-template-file",
    "--served-model-name": "-a --alias",
    "--idle-unload": "--keepalive --keep-alive --sleep-idle-seconds",
    "--max-loaded-models": "--models-max",
    "--models-file": "--models-preset",
    "--cors-origin": "--allowed-origins --cors-origins --origins",
    "--client-timeout": "-to --timeout",
    "--log-format": "--log-jsonl",
    "--input": "--input-file",
    "--output": "--output-file",
    "--max-length": "-n --predict --n-predict --num-predict --max-tokens --max-new-tokens",
    "--temperature": "--temp",
    "--repetition-penalty": "--repeat-penalty",
    "--seed": "-s",
    "--json-schema": "-j --json-schema-file --format",
    "--reasoning-effort": "--think -rea --reasoning",
    "--thinking-token-budget": "--reasoning-budget",
}
_REMARKS = {
    "name the model with no flag, as in 'tokenloom {command} MODEL'": _MODEL,
    "leave it out, as tool calls and reasoning are detected (--chat-format overrides that)": (
        "--enable-auto-tool-choice --tool-call-parser --reasoning-parser --reasoning-format --jinja"
    ),
    "leave it out, as the checkpoint says whether it generates, embeds or reranks": (
        "--task --runner --convert --embedding --embeddings --rerank --reranking --pooling"
    ),
    "leave it out, as it is not needed": (
        "--enable-prefix-caching --cache-prompt --cache-reuse --enable-chunked-prefill -cb --cont-batching -fa "
        "--flash-attn --enforce-eager --metrics --ui --webui --max-loras --max-lora-rank --load-format --no-mmap "
        "--guided-decoding-backend --structured-outputs-config --enable-prompt-tokens-details"
    ),
    "set that in each request, or in the checkpoint's generation_config.json": (
        "--temp --temperature --top-k --top-p --min-p --repeat-penalty --presence-penalty --frequency-penalty "
        "--override-generation-config"
    ),
    "set that in each request": (
        "-s --seed -n --predict --n-predict --num-predict --max-tokens --grammar -j --json-schema --format --think "
        "-rea --reasoning --reasoning-effort --reasoning-budget --chat-template-kwargs --default-chat-template-kwargs"
    ),
    "a model runs on one device, which CUDA_VISIBLE_DEVICES picks": (
        "-tp --tensor-parallel-size -pp --pipeline-parallel-size -dp --data-parallel-size -ts --tensor-split -sm "
        "--split-mode -mg --main-gpu --cpu-offload-gb -cmoe --cpu-moe -ncmoe --n-cpu-moe"
    ),
    "the KV cache has the type of the weights, and --cache-tokens sizes it": (
        "--kv-cache-dtype -ctk --cache-type-k -ctv --cache-type-v"
    ),
    "put a proxy in front for TLS": "--ssl-keyfile --ssl-certfile --ssl-key-file --ssl-cert-file",
    "set HF_TOKEN": "--hf-token -hft",
    "set HF_HOME": "--download-dir",
    "set HF_HUB_OFFLINE=1": "--offline",
}
COMMANDS = {
    **dict.fromkeys(("run", "chat"), "generate --chat --model MODEL"),
    "complete": "generate",
    "run-batch": "batch",
    **dict.fromkeys(("pull", "start"), "serve MODEL"),
}


def advice(flag: str, ours: Collection[str], command: str) -> str | None:
    """For a flag that is not among the command's own, if it is a peer's or another spelling of one."""
    spelled = flag.replace("_", "-")
    if spelled in ours:
        return f"use {spelled}"
    for own, theirs in OURS.items():
        if own in ours and spelled in theirs.split():
            return f"use {own}"
    remarks = (remark for remark, theirs in _REMARKS.items() if spelled in theirs.split())
    return next(remarks, "").format(command=command) or None


def guess(flag: str, ours: Collection[str]) -> str:
    close = get_close_matches(flag, ours, n=1, cutoff=0.8)
    return f"perhaps {close[0]}" if close else "unknown"

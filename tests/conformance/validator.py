"""The fake DeepSeek, with DeepSeek's own validator, prompt renderer and stream encoder inside."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import unittest
import uuid
from pathlib import Path

import deepseek_recipe as recipe

from ..support.deepseek import FakeDeepSeek
from ..support.harness import ROOT, ProxyTest

OPTIONS = (
    recipe.ConversionOptions(reasoning_content_behavior=recipe.ReasoningContentBehavior.Reject)
    .with_model_alias("deepseek-flash", recipe.ModelVersion.DeepseekV41Flash)
    .with_model_alias("deepseek-v4-pro", recipe.ModelVersion.DeepseekV4Pro)
)
ENCODINGS = {"deepseek-flash": recipe.DeepseekV41Encoding(), "deepseek-v4-pro": recipe.DeepseekV4Encoding()}


def needs_isolation(checks):
    """Skips a class of checks unless loopback is the only network. In CI they fail instead."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return checks
    assert not os.environ.get("CI"), "loopback must be the only network"
    return unittest.skip("this runs only where `unshare --net` works")(checks)


def convert(request):
    return recipe.ChatCompletionRequest(json.dumps(request)).convert(OPTIONS)


def real_rules(raw):
    try:
        recipe.ChatCompletionRequest(raw.decode()).convert(OPTIONS)
    except recipe.ConversionError as error:
        return json.loads(error.body)["error"]["message"]
    except ValueError as error:
        return str(error)
    if json.loads(raw).get("response_format", {}).get("type") == "json_schema":
        return "This response_format type is unavailable now"  # The live API is stricter here than its validator.
    return None


def prompt_of(request):
    """What the model would read."""
    return ENCODINGS[request["model"]].render_conversation(convert(request).conversation).prompt


def generate(handler, request, output):
    """Answer as DeepSeek would if its model wrote `output`: the ids and the chunks are DeepSeek's own."""
    converted, reply_id = convert(request), str(uuid.uuid4())
    generator = recipe.ChatCompletionRequest.chunk_generator(converted, reply_id, request["model"])
    processor = recipe.StreamProcessor(generator, converted.parsing_options)
    steps = [
        recipe.InferenceChunk.ready(prompt_usage=recipe.PromptUsage(prompt_tokens=300, prompt_cache_hit_tokens=256)),
        *(recipe.InferenceChunk.text(output[start : start + 7], 1) for start in range(0, len(output), 7)),
        recipe.InferenceChunk.finish(recipe.InferenceFinishReason.Stop),
    ]
    chunks = [chunk for step in steps for chunk in processor.push(step)] + processor.finish()
    if request.get("stream"):
        handler.begin_stream()
        for data in (*(chunk.to_json() for chunk in chunks), "[DONE]"):
            handler.chunk(f"data: {data}\n\n".encode())
        handler.chunk(b"")
    else:
        whole = recipe.ChatCompletionResponse(reply_id, request["model"], 1798216456, 300, 256)
        for chunk in chunks:
            whole.accumulate(chunk)
        handler.reply(200, whole.to_json().encode())


class ConformanceTest(ProxyTest):
    """`launch` runs the zipapp, cut off from every installed package."""

    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        zipapp = Path(folder.name, "proxy.pyz")
        subprocess.run([sys.executable, ROOT / ".ci" / "build_zipapp.py", zipapp], check=True)
        cls.command = (sys.executable, "-I", "-S", str(zipapp))

    def make_deepseek(self):
        return FakeDeepSeek(real_rules)

"""Agent libraries finish a task that needs a tool, with nothing changed but the base URL."""

import asyncio
import json
from pathlib import Path

import agents
import anthropic
import pydantic_ai
import pytest
from huggingface_hub import snapshot_download
from langchain.agents import create_agent
from pydantic import BaseModel

from tests.clients.conftest import served

MODEL = "ibm-granite/granite-4.0-350m"
TASK = "What is the temperature in Paris right now?"

typed_or_not = pytest.mark.parametrize("typed", [False, True], ids=["text", "typed"])


class Weather(BaseModel):
    """A report of the weather in a city."""

    city: str
    celsius: int


@pytest.fixture(scope="module")
def greedy_checkpoint(tmp_path_factory):
    """The libraries send no temperature or seed. A greedy default on the server makes a run repeatable."""
    folder = tmp_path_factory.mktemp("granite")
    for file in Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.jinja", "*.safetensors"])).iterdir():
        if file.name == "generation_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"do_sample": False}))
        else:
            (folder / file.name).symlink_to(file)
    return str(folder)


@pytest.fixture(scope="module", autouse=True)
def base_urls(greedy_checkpoint):
    flags = ["--model-defaults", "--served-model-name", MODEL]
    with served(greedy_checkpoint, *flags) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        patch.setenv("ANTHROPIC_BASE_URL", url)
        patch.setenv("OPENAI_API_KEY", "none")
        patch.setenv("ANTHROPIC_API_KEY", "none")
        yield


@pytest.fixture(scope="module")
def loop():
    """One for all the tests, since openai-agents keeps its connections from one run to the next."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def tool():
    """The only source of the right answer."""
    asked = []

    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        asked.append(city)
        return f"It is {23 if 'paris' in city.lower() else 5} degrees Celsius in {city}."

    yield get_temperature
    assert asked


def check(answer, typed):
    if typed:
        assert "Paris" in answer.city and answer.celsius == 23
    else:
        assert "23" in answer


@typed_or_not
@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
def test_openai_agents(loop, tool, typed, streamed):
    agent = agents.Agent(
        "Assistant", model=f"openai/{MODEL}", tools=[agents.function_tool(tool)], output_type=Weather if typed else None
    )

    async def run():
        if not streamed:
            return await agents.Runner.run(agent, TASK)
        result = agents.Runner.run_streamed(agent, TASK)
        assert [event async for event in result.stream_events()]
        return result

    check(loop.run(run()).final_output, typed)


@typed_or_not
def test_pydantic_ai(loop, tool, typed):
    agent = pydantic_ai.Agent(f"openai:{MODEL}", tools=[tool], output_type=Weather if typed else str)
    check(loop.run(agent.run(TASK)).output, typed)


@typed_or_not
def test_langchain(tool, typed):
    agent = create_agent(f"openai:{MODEL}", tools=[tool], response_format=Weather if typed else None)
    state = agent.invoke({"messages": [{"role": "user", "content": TASK}]}, {"recursion_limit": 20})
    check(state["structured_response"] if typed else state["messages"][-1].text, typed)


@typed_or_not
@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
def test_anthropic(tool, typed, streamed):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=1024,
        tools=[anthropic.beta_tool(tool)],
        messages=[{"role": "user", "content": TASK}],
        stream=streamed,
        max_iterations=10,
        **({"output_format": Weather} if typed else {}),
    )
    message = runner.until_done()
    check(message.parsed_output if typed else message.content[0].text, typed)

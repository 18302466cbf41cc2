"""LangChain's classes for Ollama, with nothing changed but the base URL."""

import pytest
from langchain.agents import create_agent
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from pydantic import BaseModel

from tests.clients.conftest import served

GRANITE, EMBEDDER = "ibm-granite/granite-4.0-350m", "sentence-transformers/all-MiniLM-L6-v2"


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
def settings():
    with served(GRANITE, EMBEDDER) as url:
        yield {"base_url": url, "validate_model_on_init": True}


@pytest.fixture
def chat(settings):
    return ChatOllama(model=GRANITE, temperature=0, num_predict=64, num_ctx=4096, **settings)


def test_an_agent_calls_a_tool_and_answers_from_its_result(chat):
    def get_weather(city: str) -> str:
        """The weather in a city."""
        return f"It is 18 degrees in {city}."

    question = {"role": "user", "content": "What is the weather in Paris?"}
    _, called, _, answer = create_agent(chat, [get_weather]).invoke({"messages": [question]})["messages"]
    assert [(call["name"], call["args"]) for call in called.tool_calls] == [("get_weather", {"city": "Paris"})]
    assert "18" in answer.content and answer.usage_metadata["output_tokens"] > 1


def test_a_pydantic_model_is_filled(chat):
    assert chat.with_structured_output(Person).invoke("Maria is 34 years old.") == Person(name="Maria", age=34)


def test_a_prompt_is_answered_in_a_stream(settings):
    pieces = list(OllamaLLM(model=GRANITE, temperature=0, **settings).stream("What is the capital of France?"))
    assert "Paris" in "".join(pieces) and len(pieces) > 2


def test_a_vector_store_finds_the_nearest_text(settings):
    texts = ["The train leaves at noon.", "A kitten is napping.", "Rome is in Italy. " * 200]
    store = InMemoryVectorStore.from_texts(texts, OllamaEmbeddings(model=EMBEDDER, **settings))
    assert store.similarity_search("a sleeping cat", k=1)[0].page_content == texts[1]

"""Real clients, unchanged, against the run's server."""

import json
import time

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.agents.playing import ADD, ask, async_client_for, client_for, episode_of, say
from tests.episodes.stage import END, add, by_turn, call

SUM = by_turn("I add. " + call("add", a=1, b=2) + call("add", a=3, b=4), "It is 3 and 7.")
TOOLS = [{"type": "function", "function": ADD}]


def one_by_one(*pieces):
    """A script that says one piece in each step of the engine."""
    left = list(pieces)
    return lambda *_: time.sleep(0.005) or left.pop(0)


def assert_it_added(trajectory):
    assert len(trajectory.sequences) == 1
    results = [each["content"] for each in trajectory.messages if each["role"] == "tool"]
    assert results == ["3", "7"]
    assert trajectory.interaction.reward == 1


def test_a_chat_completion_has_openais_form(model, says):
    says(SUM)

    def agent(row, endpoint):
        reply = ChatCompletion.model_validate(ask(endpoint, row["prompt"], tools=TOOLS).to_dict())
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == ("I add.", "tool_calls")
        arguments = [json.loads(each.function.arguments) for each in choice.message.tool_calls]
        assert arguments == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
        only = ask(endpoint, row["prompt"], tools=TOOLS, parallel_tool_calls=False)
        assert len(only.choices[0].message.tool_calls) == 1
        none = ask(endpoint, row["prompt"], tools=TOOLS, tool_choice="none")
        assert none.choices[0].message.tool_calls is None
        return reply.usage.total_tokens

    trajectory = episode_of(model, agent, max_tokens=200)
    first = trajectory.sequences[0]
    assert trajectory.interaction.reward == len(first.prompt_ids + first.completion_ids)


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_reply_ends_before_its_stop_string(model, says, tools):
    says(by_turn("Act: look. Seen: gold"))

    def agent(row, endpoint):
        assert say(endpoint, row["prompt"], stop="Seen:", tools=tools) == "Act: look."

    assert "gold" not in episode_of(model, agent, max_tokens=99).text


def test_a_stream_has_the_answer_as_it_is_written_and_no_thought_or_stop_string(model, says):
    says(one_by_one("<think>", "Hm.", "</think>", " One", " two", " ST", "AY", " ST", "OP", END))

    def agent(row, endpoint):
        options = {"stop": ["STOP"], "stream_options": {"include_usage": True}}
        stream = ask(endpoint, row["prompt"], stream=True, **options)
        *chunks, last = [ChatCompletionChunk.model_validate(each.to_dict()) for each in stream]
        pieces = [each.choices[0].delta.content for each in chunks]
        assert list(filter(None, pieces)) == ["One", " two", " STAY"]
        assert chunks[-1].choices[0].finish_reason == "stop"
        return last.usage.completion_tokens

    trajectory = episode_of(model, agent, max_tokens=99)
    assert trajectory.interaction.reward == trajectory.scored


@pytest.mark.newest
def test_streams_of_both_protocols_add_up_in_the_clients_helpers(model, says):
    from openai.types.responses import Response, ResponseStreamEvent
    from pydantic import TypeAdapter

    says(SUM)

    def agent(row, endpoint):
        client = client_for(endpoint)
        with client.chat.completions.stream(model="m", messages=row["prompt"], tools=TOOLS) as one:
            message = one.get_final_completion().choices[0].message
        tools = [{"type": "function", "strict": False, **ADD}]
        with client.responses.stream(model="m", input=row["prompt"], tools=tools) as other:
            response = other.get_final_response()
        assert message.content == response.output_text == "I add."
        calls = [each.function.arguments for each in message.tool_calls]
        assert calls == [each.arguments for each in response.output[1:]] != []

        for event in client.responses.create(model="m", input="Hi.", tools=tools, stream=True):
            TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
        cut = client.responses.create(model="m", input="Hi.", max_output_tokens=2)
        assert Response.model_validate(cut.to_dict()).status == "incomplete"

    episode_of(model, agent, max_tokens=200)


@pytest.mark.newest
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("protocol", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_openai_agents_sdk(model, says, protocol, is_streamed):
    import agents

    says(SUM)
    config = agents.RunConfig(tracing_disabled=True)

    async def agent(row, endpoint):
        own = getattr(agents, protocol)(endpoint.model, async_client_for(endpoint))
        tools = [agents.function_tool(add)]
        adder = agents.Agent(name="Adder", instructions="Add.", model=own, tools=tools)
        if is_streamed:
            result = agents.Runner.run_streamed(adder, row["prompt"], run_config=config)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(adder, row["prompt"], run_config=config)
        return result.final_output == "It is 3 and 7."

    assert_it_added(episode_of(model, agent, max_tokens=200))


@pytest.mark.newest
@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"use_responses_api": True}])
def test_langgraph(model, says, options):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    says(SUM)

    def agent(row, endpoint):
        address = {"base_url": endpoint.base_url, "api_key": endpoint.api_key}
        llm = ChatOpenAI(model=endpoint.model, **address, **options).bind_tools([add])
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [llm.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode([add]))
        graph.add_edge(START, "model")
        graph.add_conditional_edges("model", tools_condition)
        graph.add_edge("tools", "model")
        result = graph.compile().invoke({"messages": row["prompt"]})
        return result["messages"][-1].text == "It is 3 and 7."

    assert_it_added(episode_of(model, agent, max_tokens=200))

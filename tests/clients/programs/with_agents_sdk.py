"""OpenAI's Agents SDK, which speaks the Responses API."""

from agents import Agent, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI
from weather import Weather, get_weather


async def ask(api, model, question, with_tool, structured, streamed):
    agent = Agent(
        name="Forecaster",
        instructions="Be brief.",
        # Given as a string, the part of a name before its slash would be taken for a provider.
        model=OpenAIResponsesModel(model, AsyncOpenAI()),
        tools=[function_tool(get_weather)] if with_tool else [],
        output_type=Weather if structured else None,
    )
    if not streamed:
        return (await Runner.run(agent, question)).final_output
    run = Runner.run_streamed(agent, question)
    events = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    return run.final_output if structured else text

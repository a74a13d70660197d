"""pydantic-ai, which takes a structured answer as a call to its tool `final_result`."""

from pydantic_ai import Agent
from weather import Weather, get_weather

PREFIXES = {"responses": "openai", "chat": "openai-chat", "messages": "anthropic"}


async def ask(api, model, question, with_tool, structured, streamed):
    agent = Agent(
        f"{PREFIXES[api]}:{model}",
        instructions="Be brief.",
        tools=[get_weather] if with_tool else [],
        output_type=Weather if structured else str,
    )
    if not streamed:
        return (await agent.run(question)).output
    async with agent.run_stream(question) as run:
        return await run.get_output()

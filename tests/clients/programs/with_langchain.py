"""LangChain: an agent where there is a tool, and the chat model alone where there is none."""

from functools import partial

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from weather import Weather, get_weather

CHAT_MODELS = {
    "chat": ChatOpenAI,
    "responses": partial(ChatOpenAI, use_responses_api=True),
    "messages": ChatAnthropic,
}


async def ask(api, model, question, with_tool, structured, streamed):
    chat_model = CHAT_MODELS[api](model=model)
    if with_tool:
        return ask_agent(chat_model, question, structured, streamed)
    if structured:
        chain = chat_model.with_structured_output(Weather)
        return list(chain.stream(question))[-1] if streamed else chain.invoke(question)
    if streamed:
        return "".join(chunk.text for chunk in chat_model.stream(question))
    return str(chat_model.invoke(question).text)


def ask_agent(chat_model, question, structured, streamed):
    form = Weather if structured else None
    agent = create_agent(chat_model, [get_weather], system_prompt="Be brief.", response_format=form)
    start = {"messages": [{"role": "user", "content": question}]}
    if streamed:  # The mode "messages" is what makes the chat model stream.
        events = agent.stream(start, stream_mode=["messages", "values"])
        state = [value for mode, value in events if mode == "values"][-1]
    else:
        state = agent.invoke(start)
    return state["structured_response"] if structured else str(state["messages"][-1].text)

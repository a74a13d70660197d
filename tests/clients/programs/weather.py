"""The tool and the structured answer that every program uses."""

from pydantic import BaseModel


class Weather(BaseModel):
    city: str
    degrees: int


def get_weather(city: str) -> str:
    """Gives the temperature in a city.

    Args:
        city: The city's name.
    """
    return f"{city} has 7 degrees"

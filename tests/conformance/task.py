"""A task of two user turns and five model calls, one of them with parallel tool calls."""

import json
from typing import NamedTuple

from .validator import generate

MODEL = "deepseek-v4-pro"
SYSTEM = "You are a travel agent."
QUESTIONS = ("Compare the weather in Zürich and Oslo.", "And in 東京?")
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "number"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "weather", "description": "A forecast.", "parameters": SCHEMA}}


class Step(NamedTuple):
    reasoning: str
    text: str = ""
    calls: tuple = ()  # Each is a city and a number of days.


STEPS = (
    Step("Two cities, so two calls.\n\nBoth at once 🙂. ", "Checking both.", (("Zürich", 1.0), ("Oslo", 2))),
    Step(' Oslo looks odd: "rain" \\ sun. Ask again.', calls=(("Oslo", 3),)),
    Step("Now I can compare them.", "Zürich is warmer."),
    Step("One more city. 東京 is Tokyo.", calls=(("東京", 1),)),
    Step("That is all.", "Tokyo is sunny."),
)
ANSWERS = [step.text for step in STEPS if not step.calls]


def weather(city, days):
    return f"Sunny in {city}."


def model(handler, request):
    step = STEPS[[message["role"] for message in request["messages"]].count("assistant")]
    calls = "".join(
        '<｜DSML｜invoke name="weather">\n'
        f'<｜DSML｜parameter name="city" string="true">{city}</｜DSML｜parameter>\n'
        f'<｜DSML｜parameter name="days" string="false">{json.dumps(days)}</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n"
        for city, days in step.calls
    )
    markup = f"\n\n<｜DSML｜tool_calls>\n{calls}</｜DSML｜tool_calls>" if calls else ""
    generate(handler, request, f"{step.reasoning}</think>{step.text}{markup}")

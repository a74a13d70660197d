"""The tasks of `tool_loops.py`: a set to tune prompts on, and a set to count, which share no tool.

A model wrote them all before any prompt was tuned. Every value that an answer must have is made up, so
only a tool's result can give it.
"""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    result: str


@dataclass(frozen=True)
class Task:
    tools: list[dict[str, Any]]
    question: str
    calls: list[Call]  # that must all be made; with none, no tool may be called
    value: str  # that the final answer must have
    system: str = ""


def tool(name: str, description: str, /, **parameters: tuple[str, str]) -> dict[str, Any]:
    """Each parameter is a type and a description, and is required."""
    properties = {key: {"type": kind, "description": text} for key, (kind, text) in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def call(name: str, result: Any, /, **arguments: Any) -> Call:
    return Call(name, arguments, result if isinstance(result, str) else json.dumps(result))


TRAVEL = [
    tool("get_weather", "Get the current weather in a city.", city=("string", "The city's name")),
    tool("flight_status", "Get the status of a flight.", flight=("string", "The flight number")),
    tool(
        "convert_currency",
        "Convert money at today's rate.",
        amount=("number", "How much"),
        source=("string", "The currency code to convert from"),
        target=("string", "The currency code to convert to"),
    ),
]
OFFICE = [
    tool("find_employee", "Find an employee's id by name.", name=("string", "The full name")),
    tool("get_phone", "Get an employee's phone extension.", employee_id=("integer", "The employee's id")),
    tool("unread_mail", "Count the unread messages in the inbox."),
]
CODE = [
    tool("read_file", "Read a text file.", path=("string", "The file's path")),
    tool("get_ticket", "Get a ticket from the bug tracker.", number=("integer", "The ticket's number")),
]
ADD = [tool("add", "Add two numbers.", a=("integer", "The first"), b=("integer", "The second"))]
CODER = "You are a coding assistant. Be brief."

# fmt: off
TUNING = [
    Task(TRAVEL, "What's the weather in Lisbon?",
         [call("get_weather", {"temperature_c": 27, "sky": "clear"}, city="Lisbon")], "27"),
    Task(TRAVEL, "How cold is it in Tromso right now?",
         [call("get_weather", "Snow, 13 degrees below zero", city="Tromso")], "13"),
    Task(TRAVEL, "Which gate does flight BA117 leave from?",
         [call("flight_status", {"status": "on time", "gate": "C42"}, flight="BA117")], "C42"),
    Task(TRAVEL, "Is LH400 delayed, and by how much?",
         [call("flight_status", "Delayed by 85 minutes", flight="LH400")], "85"),
    Task(TRAVEL, "Convert 250 USD to EUR.",
         [call("convert_currency", "231.75", amount=250, source="USD", target="EUR")], "231.75"),
    Task(TRAVEL, "I have 40 GBP. How much is that in CHF?",
         [call("convert_currency", {"result": 44.18}, amount=40, source="GBP", target="CHF")], "44.18"),
    Task(OFFICE, "What is Maria Keller's employee id?",
         [call("find_employee", {"id": 5531}, name="Maria Keller")], "5531"),
    Task(OFFICE, "Give me the extension of employee 208.",
         [call("get_phone", "7719", employee_id=208)], "7719"),
    Task(OFFICE, "Do I have any unread mail?",
         [call("unread_mail", {"unread": 23})], "23"),
    Task(OFFICE, "How many messages are waiting for me?",
         [call("unread_mail", "61")], "61"),
    Task(CODE, "Which port is set in config.yaml?",
         [call("read_file", "host: localhost\nport: 9317\ndebug: false", path="config.yaml")], "9317", CODER),
    Task(CODE, "Who is working on ticket 88?",
         [call("get_ticket", {"title": "Crash on start", "assignee": "Okafor"}, number=88)], "Okafor", CODER),
    Task(CODE, "Read VERSION.txt and tell me the version.",
         [call("read_file", "4.19.2", path="VERSION.txt")], "4.19.2", CODER),
    Task(CODE, "What is ticket 412 about?",
         [call("get_ticket", {"title": "Thumbnails are blurry", "open": True}, number=412)], "blurry", CODER),
    Task(ADD, "What is 48213 plus 77894?",
         [call("add", "126107", a=48213, b=77894)], "126107"),
    Task(ADD, "Use the tool to add 9182 and 6455.",
         [call("add", {"sum": 15637}, a=9182, b=6455)], "15637"),
    # Two calls at once.
    Task(TRAVEL, "What are the temperatures in Rome and in Oslo?",
         [call("get_weather", "31 degrees in Rome", city="Rome"),
          call("get_weather", "14 degrees in Oslo", city="Oslo")], "14"),
    # Two calls in turn: the second needs the result of the first.
    Task(OFFICE, "What is Tom Baker's phone extension?",
         [call("find_employee", {"employee_id": 774}, name="Tom Baker"),
          call("get_phone", {"extension": 3068}, employee_id=774)], "3068"),
    Task(OFFICE, "Find the id of Ana Silva, and then use it to get her extension.",
         [call("find_employee", {"id": 912}, name="Ana Silva"),
          call("get_phone", "4455", employee_id=912)], "4455"),
    Task(TRAVEL, "Find out where flight AF22 lands, then tell me the weather there.",
         [call("flight_status", {"status": "in the air", "destination": "Denver"}, flight="AF22"),
          call("get_weather", "Windy, 19 degrees", city="Denver")], "19"),
    Task(CODE, "TODO.md names a ticket. Who is it assigned to?",
         [call("read_file", "Finish ticket 57.", path="TODO.md"),
          call("get_ticket", {"title": "Slow search", "assignee": "Lindqvist"}, number=57)],
         "Lindqvist", CODER),
    # No call.
    Task(TRAVEL, "What is the capital of Japan?", [], "Tokyo"),
    Task(OFFICE, "Who wrote Romeo and Juliet?", [], "Shakespeare"),
    Task(CODE, "What does HTML stand for?", [], "Markup", CODER),
    Task(ADD, "Hello! My name is Priya. Please greet me.", [], "Priya"),
]

SHOP = [
    tool("track_order", "Look up the delivery of an order.", order_id=("string", "The order's id")),
    tool("check_stock", "Count the units of a product in the warehouse.", sku=("string", "The product code")),
    tool("loyalty_points", "Get a customer's loyalty points.", email=("string", "The customer's email")),
]
HOME = [
    tool("room_humidity", "Read the humidity sensor of a room.", room=("string", "The room's name")),
    tool("battery_level", "Get the charge of the house battery, in percent."),
    tool("start_timer", "Start a timer, and return its code.", minutes=("integer", "Its length in minutes")),
]
LIBRARY = [
    tool("locate_book", "Find the shelf that holds a book.", title=("string", "The book's title")),
    tool("member_fines", "Get the fines that a member owes.", card=("integer", "The library card number")),
    tool(
        "reserve_room",
        "Reserve a study room.",
        day=("string", "The day of the week"),
        people=("integer", "The number of people"),
    ),
]
MARKET = [
    tool("share_price", "Get the latest price of a share.", symbol=("string", "The ticker symbol")),
    tool("account_balance", "Get the balance of a bank account.", account=("string", "The account number")),
]
ROADS = [
    tool(
        "driving_time",
        "Get the driving time between two towns in the present traffic.",
        origin=("string", "Where the trip starts"),
        destination=("string", "Where it ends"),
    )
]
SHOPKEEPER = "You are the support assistant of an online shop."

COUNTED = [
    Task(SHOP, "Where is my order A1042?",
         [call("track_order", {"status": "in transit", "location": "Leipzig"}, order_id="A1042")],
         "Leipzig", SHOPKEEPER),
    Task(SHOP, "Which company is delivering order Z77?",
         [call("track_order", "Shipped yesterday with Parcelio", order_id="Z77")], "Parcelio", SHOPKEEPER),
    Task(SHOP, "How many units of KB-200 do you have?",
         [call("check_stock", {"units": 347}, sku="KB-200")], "347", SHOPKEEPER),
    Task(SHOP, "Check the stock of product MUG9 for me.",
         [call("check_stock", "58", sku="MUG9")], "58", SHOPKEEPER),
    Task(SHOP, "My email is jo@example.com. How many points do I have?",
         [call("loyalty_points", {"points": 1865, "tier": "silver"}, email="jo@example.com")],
         "1865", SHOPKEEPER),
    Task(HOME, "How humid is the kitchen?",
         [call("room_humidity", {"humidity_percent": 63}, room="kitchen")], "63"),
    Task(HOME, "Tell me the humidity in the basement.",
         [call("room_humidity", "78%", room="basement")], "78"),
    Task(HOME, "How full is the house battery?",
         [call("battery_level", "37")], "37"),
    Task(HOME, "Start a timer for 12 minutes and tell me its code.",
         [call("start_timer", {"started": True, "code": "T-904"}, minutes=12)], "904"),
    Task(LIBRARY, "On which shelf can I find Moby Dick?",
         [call("locate_book", {"shelf": "F19", "available": True}, title="Moby Dick")], "F19"),
    Task(LIBRARY, "I'm looking for the book Dune. Where is it?",
         [call("locate_book", "Second floor, shelf S73", title="Dune")], "S73"),
    Task(LIBRARY, "My card number is 30417. What do I owe?",
         [call("member_fines", {"owed": 6.85, "currency": "USD"}, card=30417)], "6.85"),
    Task(LIBRARY, "Reserve a study room for 4 people on Friday. Which room do we get?",
         [call("reserve_room", {"confirmed": True, "room": "Juniper"}, day="Friday", people=4)], "Juniper"),
    Task(MARKET, "What is MSFT trading at?",
         [call("share_price", {"price": 438.27}, symbol="MSFT")], "438.27"),
    Task(MARKET, "Get me the price of NVDA shares.",
         [call("share_price", "143.62 USD", symbol="NVDA")], "143.62"),
    Task(MARKET, "How much money is in account DE-5520?",
         [call("account_balance", {"balance": 812.44, "currency": "EUR"}, account="DE-5520")], "812.44"),
    Task(MARKET, "Show the balance of my account, number UK-31.",
         [call("account_balance", "96.15", account="UK-31")], "96.15"),
    Task(ROADS, "How long is the drive from Leeds to York at the moment?",
         [call("driving_time", {"minutes": 53}, origin="Leeds", destination="York")], "53"),
    Task(ROADS, "I'm in Ghent and need to drive to Bruges. How long will it take?",
         [call("driving_time", "41 minutes", origin="Ghent", destination="Bruges")], "41"),
    Task(ROADS, "Driving time from Dallas to Plano, please.",
         [call("driving_time", "29 minutes, light traffic", origin="Dallas", destination="Plano")], "29"),
]
# fmt: on

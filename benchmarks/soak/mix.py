"""The soak's requests. Each is a function of its seed, and is written with the Python client's arguments.

Whatever a service might keep in a table (ids, salts, priorities, schemas, the names of unknown models and
fields) often has a value that never comes again. A table that is never pruned therefore keeps growing.
"""

from dataclasses import dataclass, field
from random import Random

CONTEXT = 512
VOCABULARY = 512  # It begins with the special tokens, and ends with the markers.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_TEXT = "the of and to in is that what query passage fish swim sea cat dog sun rain city river"
WORDS = _TEXT.split()
CUSTOMERS = [f"customer-{number}" for number in range(12)]  # adapters that stay
TRAINED, GUEST = "trained", "guest"  # an adapter that is replaced, and one that comes and goes
ALIAS = "alias"  # a name that moves between pools

_SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
_SCHEMA["additionalProperties"] = False
TOOLS = [{"name": "swim", "parameters": _SCHEMA}]
_CONSTRAINTS = [
    {"json_schema": _SCHEMA},
    {"json_schema": {"enum": [1, [2], "sea"]}},
    {"regex": "[0-9]{2}-[a-z]"},
    {"choices": ["fish", "cat", "river"]},
    {"ebnf": 'root ::= "(" [ab]+ ")"'},
]
_SHARED_PREFIXES = [" ".join(Random(seed).choices(WORDS, k=40)) for seed in range(8)]

# Each table gives the weights of one draw.
_MODELS = {"chat": 30, "customer": 16, TRAINED: 2, GUEST: 2, ALIAS: 2, "gguf": 11, "hybrid": 11}
_MODELS |= {"diffusion": 8, "embed": 9, "rerank": 9}
_APIS = {"grpc": 50, "completions": 12, "chat": 18, "responses": 10, "messages": 10}
_ENDINGS = {"answered": 91, "refused": 4, "cancelled": 2, "timed out": 2, "aborted": 1}


@dataclass
class Request:
    """`ending` is what the caller does to the request, or "refused" if it has a mistake."""

    method: str  # generate, embed or rerank
    api: str
    model: str
    prompt: str | list
    options: dict = field(default_factory=dict)
    features: list[str] = field(default_factory=list)
    ending: str = "answered"

    def add(self, feature: str, **options) -> None:
        self.features.append(feature)
        self.options |= options


def draw_request(seed: str) -> Request:
    random = Random(seed)
    model = _choose(random, _MODELS)
    if model in ("embed", "rerank"):
        request = _draw_pooling(random, model)
    else:
        request = _draw_generation(random, random.choice(CUSTOMERS) if model == "customer" else model)
    request.features += [f"model: {model}", f"API: {request.api}"]
    if random.random() < 0.1:
        request.add("priority", priority=random.randrange(-1000, 1000))
    if request.api != "grpc" and random.random() < 0.02:
        request.add("unknown field", **{f"unknown_{random.getrandbits(48)}": 1})
    request.ending = _choose(random, _ENDINGS)
    if request.ending == "refused":
        _spoil(random, request)
    elif request.ending != "answered":
        _lengthen(request)
    return request


def _choose(random: Random, weights: dict[str, int]) -> str:
    return random.choices(list(weights), list(weights.values()))[0]


def _sentence(random: Random) -> str:
    return " ".join(random.choices(WORDS, k=random.randint(2, 12)))


def _draw_pooling(random: Random, model: str) -> Request:
    texts = [_sentence(random) for _ in range(random.randint(1, 4))]
    over_http = {"embed": "embeddings", "rerank": "rerank"}[model]
    request = Request(model, random.choice(["grpc", over_http]), model, texts)
    if model == "rerank":
        request.options = {"query": _sentence(random), "top_n": 2}
    elif random.random() < 0.3:
        request.options = {"dimensions": 16}
    return request


def _draw_generation(random: Random, model: str) -> Request:
    api = _choose(random, _APIS)
    request = Request("generate", api, model, _sentence(random), {"max_tokens": random.randint(1, 8)})
    if model == "diffusion":
        request.prompt = f"sort {random.randrange(10**3, 10**7)}"
    elif random.random() < 0.3:
        request.prompt = f"{random.choice(_SHARED_PREFIXES)} {request.prompt}"
        request.add("shared prefix")
    if api not in ("grpc", "completions") or (api == "grpc" and random.random() < 0.3):
        request.prompt = [{"role": "user", "content": request.prompt}]
    elif model == "diffusion":
        request.prompt += "="
    if random.random() < 0.15:
        request.add("cache salt", cache_salt=random.choice(["a", "b", f"{random.getrandbits(64):x}"]))
    _draw_sampling(random, request)
    _draw_output(random, request)
    return request


def _draw_sampling(random: Random, request: Request) -> None:
    if random.random() < 0.5:
        request.add("greedy", temperature=0)
    else:
        narrowing = random.choice([{}, {"top_p": 0.9}, {"top_k": 20}, {"min_p": 0.05}])
        request.add("sampled", temperature=0.8, seed=random.getrandbits(31), **narrowing)
    if request.model != "diffusion" and random.random() < 0.1:
        request.add("penalties", repetition_penalty=1.2, frequency_penalty=0.3, presence_penalty=0.2)
    if request.api in ("grpc", "completions", "chat"):
        if random.random() < 0.08:
            request.add("n above 1", n=random.randint(2, 3))
        if random.random() < 0.15:
            request.add("logprobs", top_logprobs=2)
    if request.api == "grpc" and request.model != "diffusion" and random.random() < 0.04:
        request.add("prompt logprobs", prompt_logprobs=True)


def _draw_output(random: Random, request: Request) -> None:
    """At most one of a stop string, a constraint and tools."""
    takes_any_constraint = request.api in ("grpc", "completions", "chat")
    takes_tools = isinstance(request.prompt, list) and request.model != "diffusion"
    draw = random.random()
    if draw < 0.1 and request.api != "responses":
        request.add("stop strings", stop=["e", "5"])
    elif 0.1 <= draw < 0.17:
        constraint = random.choice(_CONSTRAINTS if takes_any_constraint else _CONSTRAINTS[:2])
        request.add(f"constraint: {next(iter(constraint))}", **constraint)
    elif 0.17 <= draw < 0.177 and request.model == "chat":
        # Each costs a process. They go to the pool whose grammar caches are full from the start.
        request.add("constraint: never seen before", json_schema={"const": random.getrandbits(30)})
    elif 0.2 <= draw < 0.215 and takes_tools:
        request.add("tools: required", tools=TOOLS, tool_choice="required", max_tokens=32)
    elif 0.22 <= draw < 0.25 and takes_tools:
        # A random model opens a call only if it is pushed to.
        opening = VOCABULARY - len(MARKERS) + MARKERS.index("<tool_call>")
        request.add("tools: auto", tools=TOOLS, logit_bias={opening: 8})


def _lengthen(request: Request) -> None:
    """Gives the caller time to interrupt the request."""
    if request.method != "generate":
        request.prompt *= 8
    else:
        request.options["max_tokens"] = 64


def _spoil(random: Random, request: Request) -> None:
    mistake = random.choice(["unknown model", "wrong kind of model", "too long", "bad value"])
    is_pooling = request.method != "generate"
    if mistake == "unknown model":
        request.model = f"model-{random.getrandbits(48)}"
    elif mistake == "wrong kind of model":
        request.model = "chat" if is_pooling else "embed"
    elif mistake == "too long" and is_pooling:
        request.prompt = ["sea " * CONTEXT]
    elif mistake == "too long":
        text = "1 " * 4100  # The diffusion model has the longest context, of 4,096.
        request.prompt = text if isinstance(request.prompt, str) else [{"role": "user", "content": text}]
    elif is_pooling:
        request.prompt = []
    elif random.random() < 0.1 and not {"tools", "regex", "choices", "ebnf"} & request.options.keys():
        mistake = "bad schema"
        request.options["json_schema"] = {"type": "string", "pattern": f"({random.getrandbits(30)}"}
    else:
        request.options["top_p"] = -1
    request.features = [f"mistake: {mistake}"]

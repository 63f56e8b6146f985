"""A tokenizer with a chat template that shows tools, and requests of every kind for it."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}<end>{% endif %}"
    "{% for message in messages %}{{ message.role + ': ' + message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {{ mood }}{% endif %}"
)
TOOL = {"function": {"parameters": {"type": "object"}, "name": "weather"}, "type": "function"}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"at":"Ås"}'}}


def user(content):
    return {"role": "user", "content": content}


BODIES = [
    {"prompt": "Once upon a time, 东京"},
    {"prompt": "Once", "add_special_tokens": False},
    {"messages": [{"role": "system", "content": "Be brief."}, user("Hello")]},
    {"messages": [user("Hi"), {"role": "developer", "content": "Be brief."}, user("Hello")]},
    {"messages": [user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])]},
    {"messages": [user("Hello")], "chat_template_kwargs": {"mood": "glad"}},
    {"messages": [user("Hello")], "add_generation_prompt": False},
    {"messages": [user("Hello")], "truncate_prompt_tokens": 7},
    {
        "tools": [TOOL],
        "tool_choice": "none",
        "messages": [
            user("Rain?"),
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "No"},
        ],
    },
]


def write_tokenizer(folder, template=TEMPLATE):
    """A token a byte. A completion starts with one more."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<start>", "<end>"]
    bytewise = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.post_processor = processors.TemplateProcessing("<start> $A", None, [("<start>", 256)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<start>", eos_token="<end>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer

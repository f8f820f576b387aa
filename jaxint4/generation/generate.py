"""From prompts to text."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxint4.core.checks import check_count
from jaxint4.data.chat.messages import Conversation, Messages, Tools
from jaxint4.data.tokenizer import Tokenizer, listed_stop_ids
from jaxint4.generation.decoding import decode
from jaxint4.generation.prefill import Memory
from jaxint4.generation.sampling import Sampler
from jaxint4.models.decoder import Model
from jaxint4.ops.attention.cache import CacheType, cache_type

Prompt = str | Messages | Conversation
_SPARE_TOKENS = 512  # a batch's longest prompt is at most twice its shortest, plus this many


class Verbatim(str):
    """A prompt that is in the model's chat format already."""


def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompts: str | Sequence[Prompt],
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    *,
    chat: bool | None = None,
    tools: Tools | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    batch_size: int = 32,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: Sequence[int] | None = None,
    seed: int = 0,
    cache: CacheType | None = None,
    memory: Memory | None = None,
) -> list[str]:
    """Returns the model's answer to each prompt.

    Args:
        prompts: Each is text, or a list of `{"role": ..., "content": ...}` messages.
        max_new_tokens: The most tokens in one answer.
        temperature: 0 takes the likeliest token.
        chat: Whether text goes through the chat template; by default, if there is one.
        tools: JSON schemas of the functions that the model may call, in OpenAI's format.
        chat_template_kwargs: Variables for the template, such as `{"enable_thinking": False}`.
        batch_size: The most prompts that run together.
        top_k: Sample from only this many of the likeliest tokens.
        top_p: Of those, keep only the fewest whose probabilities add up to this.
        stop_tokens: The ids that end an answer; by default, the model's and its template's.
        seed: Equal seeds give equal samples.
        cache: The KV cache's type: "int8", or a float type. By default, the activations'.
        memory: Keeps the KV cache from one turn of a conversation to the next.
    """
    check_count(batch_size, "batch_size", least=1)
    prompts = [prompts] if isinstance(prompts, str) else prompts
    encoded = [
        encode_prompt(model, tokenizer, prompt, chat, tools, chat_template_kwargs)
        for prompt in prompts
    ]
    batches = _batches([len(ids) for ids in encoded], batch_size)
    if len(batches) > 1:  # so that a prefix which the prompts share is read only once
        memory = memory or Memory()
    options: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "stop_tokens": stop_tokens}
    options |= {"seed": seed, "cache": cache, "memory": memory}
    answers: list[list[int]] = [[] for _ in encoded]
    start = 0
    for rows in batches:
        ids = [encoded[row] for row in rows]
        for row, token in generate_tokens(
            model, tokenizer, ids, max_new_tokens, temperature, batch=start, **options
        ):
            answers[rows[row]].append(token)
        start += len(rows)
    return ["".join(text) for text in map(tokenizer.decode_stream, answers, encoded)]


def _batches(lengths: list[int], size: int) -> list[list[int]]:
    """Groups prompts by length, since each row's cache is as long as the longest one's."""
    batches: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        last = batches[-1] if batches else []
        if 0 < len(last) < size and lengths[row] <= 2 * lengths[last[0]] + _SPARE_TOKENS:
            last.append(row)
        else:
            batches.append([row])
    return batches


def stream(
    model: Model,
    tokenizer: Tokenizer,
    prompt: Prompt,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    *,
    chat: bool | None = None,
    tools: Tools | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: Sequence[int] | None = None,
    seed: int = 0,
    cache: CacheType | None = None,
    memory: Memory | None = None,
) -> Iterator[str]:
    """Yields the answer to one prompt as it is written. The arguments are those of `generate`."""
    ids = encode_prompt(model, tokenizer, prompt, chat, tools, chat_template_kwargs)
    options: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "stop_tokens": stop_tokens}
    options |= {"seed": seed, "cache": cache, "memory": memory}
    tokens = generate_tokens(model, tokenizer, [ids], max_new_tokens, temperature, **options)
    return tokenizer.decode_stream((token for _, token in tokens), ids)


def encode_prompt(
    model: Model,
    tokenizer: Tokenizer,
    prompt: Prompt,
    chat: bool | None = None,
    tools: Tools | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[int]:
    """Returns the prompt's token ids, checked against the model's context and vocabulary."""
    ids = prompt_ids(tokenizer, prompt, chat, tools, chat_template_kwargs)
    model.check_length(len(ids), "The prompt")
    model.check_tokens([ids])
    return ids


def prompt_ids(
    tokenizer: Tokenizer,
    prompt: Prompt,
    chat: bool | None = None,
    tools: Tools | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[int]:
    if chat is None:
        chat = tokenizer.chat_template is not None and not isinstance(prompt, Verbatim)
    if isinstance(prompt, str) and chat:
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, str):
        if tools or chat_template_kwargs:
            raise ValueError("tools and chat_template_kwargs need a chat template, and chat=True.")
        ids = tokenizer.encode_start(prompt)
    elif isinstance(prompt, Conversation):
        ids = tokenizer.encode_conversation(prompt)
    elif isinstance(prompt, list | tuple):
        ids = tokenizer.encode_chat(prompt, tools=tools, chat_template_kwargs=chat_template_kwargs)
    else:
        raise TypeError(
            f"A prompt is text or a list of messages, not a {type(prompt).__name__}. "
            "To generate from one conversation, pass [messages]."
        )
    if not ids:
        raise ValueError("The prompt is empty, so there is nothing to continue.")
    return ids


def generate_tokens(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    temperature: float,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: Sequence[int] | None = None,
    seed: int = 0,
    batch: int = 0,
    cache: CacheType | None = None,
    memory: Memory | None = None,
) -> Iterator[tuple[int, int]]:
    """Yields `(row, token)` until each row reaches a limit or a stop token, which is not yielded.

    The arguments are those of `generate`. Under one seed, each `batch` number gives other samples.
    """
    check_count(max_new_tokens, "max_new_tokens", least=0)
    sampler = Sampler(temperature, top_k, top_p)
    cache_dtype = None if cache is None else cache_type(cache)
    key = jax.random.fold_in(jax.random.key(seed), batch) if temperature else None
    if stop_tokens is None:
        stop_tokens = [*tokenizer.stop_ids, *listed_stop_ids(model.files)]
    stops = set(stop_tokens)
    for token in stops:
        check_count(token, "A stop token", least=0)
    stops = {token for token in stops if token < model.config.vocab}
    # The last token is never fed to the model, so it needs no place in the context.
    limits = [min(max_new_tokens, model.config.context + 1 - len(prompt)) for prompt in prompts]

    def run() -> Iterator[tuple[int, int]]:
        running = list(range(len(prompts)))
        steps = decode(
            model,
            prompts,
            max(limits),
            sampler,
            key,
            memory,
            cache=cache_dtype,
            active=running,
            stops=stops,
        )
        for count, tokens in enumerate(steps, 1):
            running[:] = [row for row in running if tokens[row] not in stops]
            yield from ((row, int(tokens[row])) for row in running)
            if count < max_new_tokens and any(limits[row] == count for row in running):
                message = f"An answer was cut at the context of {model.config.context} tokens."
                warnings.warn(message, stacklevel=2)
            running[:] = [row for row in running if count < limits[row]]
            if not running:
                return

    return run() if max_new_tokens else iter(())

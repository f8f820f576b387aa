"""Downloads a small chat model, quantizes, saves and reloads it, and streams an answer."""

import tempfile
import time

import jaxint4 as j4

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue? Answer in two sentences."
PASSAGE = """A lighthouse keeper's day began at dusk. He climbed the stairs, trimmed the wicks,
wiped the soot from the lens and wound the clockwork that turned it. Through the night he noted the
wind, the weather and each ship that passed. In fog he sounded the horn until his ears rang. At dawn
he put out the flame and drew the curtains, because sunlight through the lens could start a fire.
Supplies came by boat once a month, if the sea allowed it, and with them came letters and news."""

print(f"Quantizing {MODEL}")
original = j4.load(MODEL)
with tempfile.TemporaryDirectory() as folder:
    j4.save(j4.quantize(original, j4.INT4), folder)
    model, tokenizer = j4.load(folder), j4.load_tokenizer(folder)

print(f"\n> {QUESTION}")
for text in j4.stream(model, tokenizer, QUESTION, max_new_tokens=96):
    print(text, end="", flush=True)

sizes = j4.summary(model)
print(f"\n\nSize      {sizes.nbytes / 1e6:.0f} MB, from {j4.summary(original).nbytes / 1e6:.0f} MB")
print(f"Kernel    {', '.join(sorted({layer.kernel for layer in sizes.layers}))}")

scores = j4.evaluate(model, tokenizer.encode(PASSAGE), reference=original)
print(
    f"Distance  KL {scores.kl:.3f} from the float model; {scores.top1_agreement:.0%} same choices"
)

memory = j4.Memory()
for _ in range(2):  # the first run compiles, and leaves the prompt in the memory
    start = time.perf_counter()
    j4.generate(model, tokenizer, QUESTION, max_new_tokens=128, stop_tokens=(), memory=memory)
print(f"Speed     {128 / (time.perf_counter() - start):.0f} tokens per second")

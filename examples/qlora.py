"""Teaches a small 4-bit chat model to turn bookings into JSON, and merges that back into 4 bits."""

import json
import random

import optax

import jaxint4 as j4

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("Ada", "Bruno", "Chen", "Dara", "Elif", "Femi", "Greta", "Hugo", "Ines", "Jun")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
FORMS = (
    "This is {name}. A table for {guests} on {day}, please.",
    "Could you fit {guests} of us in on {day}? The name is {name}.",
    "{name} called about {day}, with {guests} guests.",
)

bookings = [{"name": n, "day": d, "guests": g} for n in NAMES for d in DAYS for g in range(2, 10)]
random.seed(0)
random.shuffle(bookings)
rows = [{"prompt": random.choice(FORMS).format(**b), "completion": json.dumps(b)} for b in bookings]
unseen, training = rows[:16], rows[16:]


def try_out(label: str, model: j4.Model) -> None:
    answers = j4.generate(model, tokenizer, [row["prompt"] for row in unseen], max_new_tokens=24)
    right = sum(answer == row["completion"] for answer, row in zip(answers, unseen, strict=True))
    megabytes = j4.summary(model).nbytes / 1e6
    print(f"{label:8}{right:2}/{len(unseen)} right, {megabytes:.0f} MB: {answers[0]!r}", flush=True)


model, tokenizer = j4.load(MODEL, format=j4.NF4), j4.load_tokenizer(MODEL)
print(f"> {unseen[0]['prompt']}")
try_out("base", model)

examples = j4.read_examples(training, tokenizer)
trainer = j4.Trainer(j4.add_lora(model, rank=16, alpha=32), optax.adamw(5e-4), progress=True)
tuned = trainer.fit(j4.Batches(examples, batch_size=4, steps=30))
try_out("tuned", tuned)

try_out("rounded", j4.merge_lora(tuned, method="nearest", report=None))
# A task this narrow needs less text than the default, and no tuning of scales.
try_out("merged", j4.merge_lora(tuned, data=examples, windows=8, steps=0))

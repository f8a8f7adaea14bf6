"""A language model with a cache, which writes text: python examples/write_text.py FILE_OF_TEXT

It needs the extras `executorch` and `transformers`, and takes several minutes.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import edgequant as eq

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), AutoTokenizer.from_pretrained(NAME)
build = eq.compile(model, sys.argv[1], "xnnpack", precision="8da4w", context=512)
build.save("out/smollm2")
print(build.report)

prompt = tokenizer("A microcontroller is", return_tensors="pt").input_ids
print(tokenizer.decode(build.generate(prompt, max_new_tokens=32)[0]))

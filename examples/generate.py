"""Generate through transformers' Auto classes and a pipeline: python examples/generate.py MODEL"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer, pipeline

import bypath.hf  # noqa: F401 - registers the Auto classes

source = sys.argv[1]
model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)

asked = tokenizer("The miller", return_tensors="pt")
model.generate(**asked, max_new_tokens=16, streamer=TextStreamer(tokenizer))

write = pipeline("text-generation", model=model, tokenizer=tokenizer)
for answer in write("The miller", max_new_tokens=16, do_sample=False, num_beams=3, num_return_sequences=2):
    print(answer["generated_text"])

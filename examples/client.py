"""Stream from `bypath serve` with OpenAI's client: python examples/client.py http://127.0.0.1:8000/v1"""

import os
import sys

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1], api_key=os.environ.get("BYPATH_API_KEY", "none"))
model = client.models.list().data[0].id
asked = [{"role": "user", "content": "Why is the sky blue?"}]
for chunk in client.chat.completions.create(model=model, messages=asked, max_tokens=24, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print(f"\nSaved {chunk.compute['saved_share']:.0%} of the FLOPs of the dense twin.")

"""python examples/openai_client.py [URL], with any key in OPENAI_API_KEY."""

import os
import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field

url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("OPENAI_API_KEY", "unused"))
ask = {
    "model": client.models.list().data[0].id,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
}

for chunk in client.chat.completions.create(**ask, stream=True):
    print(chunk.choices[0].delta.content, end="", flush=True)
print()


class Place(BaseModel):
    city: str = Field(max_length=20)
    continent: Literal["Africa", "Asia", "Europe"]


print(client.chat.completions.parse(**ask, response_format=Place).choices[0].message.parsed)

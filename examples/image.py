"""python examples/image.py [URL [FILE]], against `twinpool serve HuggingFaceTB/SmolVLM-256M-Instruct`."""

import base64
import io
import os
import sys
from pathlib import Path

from openai import OpenAI
from PIL import Image, ImageDraw

url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("OPENAI_API_KEY", "unused"))

if sys.argv[2:]:
    file = Path(sys.argv[2]).read_bytes()
else:
    picture = Image.new("RGB", (640, 320), "white")
    ImageDraw.Draw(picture).circle((160, 160), 120, fill="red")
    picture.save(drawn := io.BytesIO(), "PNG")
    file = drawn.getvalue()

question = [
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file).decode()}"}},
    {"type": "text", "text": "What is in this picture?"},
]
reply = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": question}],
    temperature=0,
    max_tokens=30,
)
print(reply.choices[0].message.content.strip())

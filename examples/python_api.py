"""python examples/python_api.py [MODEL]"""

import sys

import twinpool

with twinpool.start(sys.argv[1] if sys.argv[1:] else None, max_model_len=512) as llm:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for piece in llm.stream(question, temperature=0, max_tokens=20):
        print(piece.text, end="", flush=True)
    print()

    answer = llm.generate(question, structured_outputs={"choice": ["Lyon", "Paris"]}, temperature=0)
    print(answer.text)

    for each in llm.generate_many(["One, two,", "Monday, Tuesday,"], temperature=0, max_tokens=3):
        print(repr(each.text))

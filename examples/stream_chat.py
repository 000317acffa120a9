"""Streams an answer through the Python client, which resumes it elsewhere if a server dies.

python examples/stream_chat.py "Name three rivers."
"""

import argparse

from splitserve import Client, make_request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question")
    parser.add_argument("--target", default="127.0.0.1:50051", help="Generation servers, with commas.")
    arguments = parser.parse_args()

    request = make_request([{"role": "user", "content": arguments.question}], max_tokens=60, temperature=0)
    with Client(arguments.target) as client:
        for result in client.stream(request):
            print(result.beams[0].text, end="", flush=True)
    print()


if __name__ == "__main__":
    main()

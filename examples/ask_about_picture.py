"""Asks SmolVLM about a picture. The vision tower runs here, and the server gets its embeddings.

splitserve serve --model HuggingFaceTB/SmolVLM-256M-Instruct
python examples/ask_about_picture.py photo.jpg "What is in this picture?"
"""

import argparse
import itertools
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps

from splitserve import Client, make_request, to_tensor
from splitserve.v1 import Request


def picture_request(model: str, picture: Image.Image, question: str) -> Request:
    processor = transformers.AutoProcessor.from_pretrained(model)
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(turns, add_generation_prompt=True)
    # Splitting shows the model more detail, for up to 17 times the work.
    inputs = processor(text=text, images=[picture], do_image_splitting=False, return_tensors="pt")
    tower: Any = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        embeddings = tower.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask).pooler_output

    ids, start = inputs.input_ids[0].tolist(), 0
    request = make_request(ids, max_tokens=100)
    request.multimodal_embedding.CopyFrom(to_tensor(torch.cat(list(embeddings)).flatten(0, -2)))
    for token, run in itertools.groupby(ids):
        length = len(list(run))
        if token == tower.config.image_token_id:
            request.multimodal_input.multimodal_positions.append(start)
            request.multimodal_input.multimodal_lengths.append(length)
        start += length
    return request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture")
    parser.add_argument("question")
    parser.add_argument("--target", default="127.0.0.1:50051")
    arguments = parser.parse_args()
    picture = ImageOps.exif_transpose(Image.open(arguments.picture)).convert("RGB")
    with Client(arguments.target) as client:
        for result in client.stream(picture_request(client.model_info().model, picture, arguments.question)):
            print(result.beams[0].text, end="", flush=True)
    print()


if __name__ == "__main__":
    main()

"""Loads models in the test process, which has already imported transformers."""

import json
from unittest import mock

from common.models import describe, source
from common.options import Options


def load_card(model, cache_directory, **options):
    with mock.patch.object(source, "_describe", describe.describe):
        return source.find_model(Options(model=str(model), cache_dir=str(cache_directory), **options))


def update_json_file(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))

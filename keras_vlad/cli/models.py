"""The `keras-vlad models` command."""

import json

from keras_vlad.cli import options
from keras_vlad.specs import classic_presets
from keras_vlad.specs.presets import PRESETS, RECOMMENDED_PRESET


def models(as_json: options.AsJson = False) -> None:
    """List the available models."""
    summaries = {name: preset.summary for name, preset in PRESETS.items() if preset.backbone}
    summaries[RECOMMENDED_PRESET] += " (recommended)"
    summaries |= {name: f"places: {preset.summary}" for name, preset in classic_presets.PRESETS.items()}
    lines = [f"{name:22}{summary}" for name, summary in summaries.items()]
    print(json.dumps(summaries) if as_json else "\n".join(lines))

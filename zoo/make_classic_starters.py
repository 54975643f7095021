"""Fits the classic presets' pretrained codebooks: `python zoo/make_classic_starters.py IMAGES`."""

import argparse

from keras_vlad.classic import PRESETS, ImageModel
from keras_vlad.classic.image_model import CODEBOOK_DIRECTORY, create_estimator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    args = parser.parse_args()
    for name, preset in PRESETS.items():
        model = ImageModel(name, create_estimator(preset), features=preset.features)
        model.adapt(args.images)
        model.vocabulary = "starter"
        model.save(CODEBOOK_DIRECTORY / f"{name}.npz")
        print(model.info)


if __name__ == "__main__":
    main()

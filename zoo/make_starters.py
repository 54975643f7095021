"""Fits the pretrained codebooks that ship in the package: `python -m zoo.make_starters IMAGES [PRESET...]`.

Use only openly licensed images; zoo/README.md credits those behind the present files.
"""

import argparse

from keras_vlad import zoo
from keras_vlad.zoo import pretrained_codebooks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("presets", nargs="*", help="default: every preset that has a codebook")
    args = parser.parse_args()
    bundled_presets = [path.stem for path in pretrained_codebooks.CODEBOOK_DIRECTORY.glob("*.npz")]
    for preset in args.presets or bundled_presets:
        model = zoo.build(preset)
        model.adapt(args.images)
        pretrained_codebooks.save_codebook(model.pooling, preset)
        print(preset)


if __name__ == "__main__":
    main()

"""Runs the `keras-vlad` command as `python -m keras_vlad`."""

from keras_vlad.cli import main

if __name__ == "__main__":
    main()

"""Feature extraction from images, frames and faces, locally or on Dask."""

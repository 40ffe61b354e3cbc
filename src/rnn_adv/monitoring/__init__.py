"""The detection pipeline, and the drivers that feed it from files, growing logs and Dask."""

"""Where tasks run. Only this package imports Dask and Dask-CUDA, and only once a task is sent to them."""

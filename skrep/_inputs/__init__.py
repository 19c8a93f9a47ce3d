"""Users' arrays, targets, options, tensors and Dask arrays, checked once."""

"""The client's verbs for Dask tables: plan on a sample, then run the pandas code on each part."""

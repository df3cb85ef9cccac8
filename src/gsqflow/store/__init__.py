"""The output folder: results, their records and the manifest. Free of torch."""

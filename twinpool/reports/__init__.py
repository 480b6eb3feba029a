"""The HTML reports of `bench`, `tune` and `plan`."""

"""The operators that a model is made of, with one implementation per kind of device."""

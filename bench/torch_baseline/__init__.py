"""The model, attention and adapters that torch_decode.py times."""

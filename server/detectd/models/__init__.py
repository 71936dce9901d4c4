"""Reads every kind of model into one ONNX graph. `load.load_model` is the way in."""
